#include <fulmen/cli/command_config.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/own_runs.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// The defaults of these options have changed between releases, so the checkpoint's values are kept.
void keep_data_options(Node& given, const Node& saved) {
  const std::string data = lowercase(class_named_by(nearest_node(given, "data")));
  if (data.empty() || data != lowercase(class_named_by(nearest_node(saved, "data")))) return;
  for (const std::string name : {"shuffle", "flip", "horizontal_flip", "max_length"}) {
    const Node value = nearest_node(saved, "data." + name);
    if (value.key == name && nearest_node(given, "data." + name).key != name)
      set_option(given, "data." + name, value);
  }
}

}  // namespace

Arguments arguments_for(const std::string& command,
                        const std::vector<std::pair<std::string, std::string>>& options) {
  std::vector<std::string> words = {command};
  for (const auto& [name, value] : options)
    words.push_back((name.starts_with("--") ? "" : "--") + name + "=" +
                    (value.empty() ? "''" : value));
  return parse_arguments(words);
}

std::shared_ptr<const ConfigFacts> facts_of(const Arguments& arguments, const Catalog& catalog) {
  const auto saved_config_has = [arguments](const std::string& word) {
    const auto found = checkpoint_with_config(arguments.config, own_runs(arguments));
    return found && has_value(saved_config(*found), word);
  };
  return std::make_shared<ConfigFacts>(ConfigFacts{saved_config_has, catalog.metrics});
}

Node completed_from_checkpoint(Node given, const std::vector<fs::path>& run_dirs) {
  const auto found = checkpoint_with_config(given, run_dirs);
  if (!found) return given;
  Node saved = saved_config(*found);
  if (const Node* seed = saved.find("seed_everything");
      seed != nullptr && draws_seed(given.find("seed_everything")))
    given.set("seed_everything", *seed);
  if (const Node* model = given.find("model");
      model != nullptr && model->find("class_path") != nullptr) {
    keep_data_options(given, saved);
    return given;
  }

  Node config = Node::map(given.where);
  follow_moved_file(saved, found->path);
  merge_config(config, saved);
  if (!needs_base(found->state.part("model"))) {
    for (const char* name : {"weights_path", "weights_strict", "weights_prefix"})
      set_option(config, name, {});
  }
  if (search_word(*given.find("ckpt_path")))
    set_option(config, "trainer.default_root_dir", Codec<fs::path>::write(root_of(given)));
  merge_config(config, given);
  return config;
}

Config config_of(const Node& tree, const Catalog& catalog, const Arguments& arguments,
                 const std::vector<fs::path>& run_dirs) {
  Config config(tree, catalog);
  config.run_dirs = run_dirs;
  config.config_files = config_files_of(arguments);
  return config;
}

}  // namespace fulmen::detail
