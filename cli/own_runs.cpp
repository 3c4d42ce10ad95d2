#include <fulmen/cli/config.h>
#include <fulmen/cli/own_runs.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/data/names_state.h>
#include <fulmen/trainer/checkpoint/relocation.h>

#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// One list of config files may contain the other, since a further file often just adds options.
bool has_same_files(const Settings& saved, const Arguments& arguments) {
  if (!saved.contains(kConfigFilesSetting)) return true;
  const std::vector<std::string> theirs = names_of_text(saved.at(kConfigFilesSetting));
  const std::vector<std::string> ours = names_of_text(config_files_of(arguments));
  return std::ranges::includes(theirs, ours) || std::ranges::includes(ours, theirs);
}

bool has_same_data(const Settings& saved, const Relocation& relocation, const Node& config) {
  const auto differs = [&](const std::string& setting, const Node* given, const auto& is_same) {
    return given != nullptr && given->is_scalar() && saved.contains(setting) &&
           !is_same(saved.at(setting), *given);
  };
  const auto is_same_class = [](const std::string& name, const Node& given) {
    return lowercase(name) == lowercase(class_named_by(given));
  };
  const auto is_same_path = [&](const fs::path& path, const Node& given) {
    const fs::path present = Codec<fs::path>::read(given);
    std::error_code absent;
    return path == present || fs::equivalent(path, present, absent) ||
           fs::equivalent(relocation.counterpart(path).value_or(""), present, absent) ||
           (path.filename() == present.filename() && !fs::exists(path, absent));
  };
  const auto is_same_text = [](const std::string& text, const Node& given) {
    return text == given.text;
  };
  for (const std::string section : {"model", "data"}) {
    const Node* object = config.find(section);
    if (object == nullptr) continue;
    if (differs(section + ".class_path", object->find("class_path"), is_same_class)) return false;
    const Node* options = object->find("init_args");
    const std::string start = section + ".init_args.";
    if (options != nullptr && (differs(start + "path", options->find("path"), is_same_path) ||
                               differs(start + "train", options->find("train"), is_same_path) ||
                               differs(start + "target", options->find("target"), is_same_text)))
      return false;
  }
  return true;
}

}  // namespace

fs::path root_of(const Node& config) {
  const Node root = nearest_node(config, "trainer.default_root_dir");
  return root.is_scalar() && !root.text.empty() ? Codec<fs::path>::read(root) : fs::current_path();
}

// The names are relative to the root, so that they stay the same when a project moves.
std::string config_files_of(const Arguments& arguments) {
  std::set<std::string> names;
  std::error_code unreadable;
  for (const fs::path& file : arguments.config_files)
    names.insert(fs::proximate(file, root_of(arguments.config), unreadable));
  return text_of_names({names.begin(), names.end()});
}

std::vector<fs::path> own_runs(const Arguments& arguments) {
  const Node* ckpt_path = arguments.config.find("ckpt_path");
  if (ckpt_path == nullptr || !search_word(*ckpt_path)) return {};
  const fs::path root = root_of(arguments.config);
  std::vector<std::pair<fs::path, std::optional<int>>> runs;
  int most = -1;
  for (const fs::path& run : version_folders(root)) {
    std::optional<int>& likeness = runs.emplace_back(run, std::nullopt).second;
    const std::optional<FoundCheckpoint> header = newest_header_in(run);
    if (!header) continue;
    const Settings saved = header->state.part("settings").texts();
    const Relocation relocation = Relocation::of_checkpoint(header->path, header->state);
    likeness = (has_same_files(saved, arguments) ? 2 : 0) +
               (has_same_data(saved, relocation, arguments.config) ? 1 : 0);
    most = std::max(most, *likeness);
  }
  std::vector<fs::path> folders;
  for (const auto& [run, likeness] : runs) {
    // A run without a readable checkpoint is kept: it may be this config's, and then its damage
    // must be reported.
    if (!likeness || (likeness == most && most > 0)) folders.push_back(run);
  }
  return folders;
}

}  // namespace fulmen::detail
