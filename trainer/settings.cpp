#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/settings.h>

namespace fulmen::detail {
namespace {

void flatten(const Node& node, const std::string& name, Settings& settings) {
  const bool lists_objects = node.is_list() && !node.children.empty() &&
                             node.children.front().find("class_path") != nullptr;
  if (!node.is_map() && !lists_objects) {
    settings[name] = node.brief();
    return;
  }
  std::map<std::string, int> seen;
  for (const Node& child : node.children) {
    std::string key = lists_objects ? child.find("class_path")->text : child.key;
    if (const int count = ++seen[key]; count > 1) key += fmt::format("#{}", count);
    flatten(child, name.empty() ? key : name + "." + key, settings);
  }
}

}  // namespace

Settings settings_of(const Node& config) {
  Settings settings;
  flatten(config, "", settings);
  for (const char* start : {"ckpt_path", "weights_path", "weights_strict", "weights_prefix"})
    settings.erase(start);
  return settings;
}

Settings settings_of(const RunOptions& run, TrainerOptions options) {
  Node config = Node::map();
  config.set("trainer", write_options(schema_of(options)));
  config.set("amp", write_options(schema_of(options.amp)));
  Settings all = run.settings;
  all.merge(settings_of(config));
  return all;
}

void report_changes(const Settings& saved, const Settings& present) {
  Settings all = saved;
  all.insert(present.begin(), present.end());
  all.erase(kConfigFilesSetting);
  std::string lines;
  for (const auto& [name, value] : all) {
    // An option on one side only came with its class, or with another version of fulmen.
    const bool on_both_sides = saved.contains(name) && present.contains(name);
    if (!on_both_sides && !name.ends_with(".class_path")) continue;
    const std::string before = saved.contains(name) ? value : "none";
    const std::string now = present.contains(name) ? present.at(name) : "none";
    if (before == now) continue;
    lines += fmt::format("\n  {}: {} -> {}", name, before, now);
    if (name == "seed_everything")
      lines += " (random numbers and the order of samples still go on from the checkpoint)";
  }
  if (!lines.empty())
    note(printable("Options have changed since the checkpoint, and the new values hold:" + lines));
}

}  // namespace fulmen::detail
