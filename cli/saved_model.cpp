#include <fmt/format.h>
#include <fulmen/cli/command_config.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/own_runs.h>
#include <fulmen/cli/saved_model.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>

#include <set>

namespace fulmen::detail {
namespace {

FoundCheckpoint checkpoint_in_file(const std::filesystem::path& path, Arguments arguments) {
  arguments.config.set("ckpt_path", Node::string(path.string(), Location::command_line()));
  std::error_code unreadable;
  if (std::filesystem::is_directory(path, unreadable) && !is_search_word(path)) {
    throw InputError(fmt::format(
        "{}: is a folder. Name a checkpoint in it; or name \"last\" or \"best\", and override "
        "trainer.default_root_dir.",
        path.string()));
  }
  auto found = find_checkpoint(Codec<std::filesystem::path>::read(Node::string(path.string())),
                               own_runs(arguments), Contents::for_evaluation);
  if (!found) {
    throw InputError(fmt::format(
        "there is no checkpoint under {}. Name a file, or override trainer.default_root_dir.",
        root_of(arguments.config).string()));
  }
  refuse_fallback(*found);
  return std::move(*found);
}

void keep_only(Node& map, const std::set<std::string>& keys) {
  std::erase_if(map.children, [&](const Node& entry) { return !keys.contains(entry.key); });
}

// Of fulmen's own callbacks, only Lora changes a prediction. Those of the user's may.
void drop_idle_callbacks(Node& callbacks, const Catalog& catalog, const Catalog& built_in) {
  std::erase_if(callbacks.children, [&](const Node& object) {
    const std::string name = class_named_by(object);
    const auto& ours = built_in.callbacks.entries();
    return name != "Lora" && ours.contains(name) &&
           ours.at(name).blueprint == catalog.callbacks.entries().at(name).blueprint;
  });
}

Node config_for_prediction(const FoundCheckpoint& checkpoint, bool is_file) {
  const Location where{checkpoint.path.string()};
  Node tree = Node::map(where);
  if (!checkpoint.state.contains("config")) {
    constexpr const char* kPrecision = "settings.trainer.precision";
    if (checkpoint.state.contains(kPrecision))
      set_option(tree, "trainer.precision", Node::string(checkpoint.state.text(kPrecision), where));
    return tree;
  }
  Node saved = saved_config(checkpoint);
  if (is_file) follow_moved_file(saved, checkpoint.path);
  std::set<std::string> sections = {"seed_everything", "trainer", "amp", "model", "data"};
  if (needs_base(checkpoint.state.part("model")))
    sections.insert({"weights_path", "weights_strict", "weights_prefix"});
  keep_only(saved, sections);
  if (Node* trainer = saved.find("trainer")) {
    std::set<std::string> options = {"precision", "plugins", "callbacks", "fast_kernels"};
    // What has trained on a GPU may be served without one.
    if (nearest_node(*trainer, "accelerator").text == "cpu") options.insert("accelerator");
    keep_only(*trainer, options);
  }
  merge_config(tree, std::move(saved));
  return tree;
}

void require_saved_classes(const Node& tree, const Catalog& catalog) {
  catalog.for_each([&](const std::string& section, const auto& registry) {
    const Node& node = nearest_node(tree, section);
    if (!section.ends_with(node.key) || node.key.empty()) return;
    for (const Node& object : node.is_list() ? node.children : std::vector{node}) {
      const Node* name = object.find("class_path");
      if (name == nullptr || name->where.is_command_line() ||
          registry.entries().contains(name->text))
        continue;
      name->where.fail(printable(fmt::format(
          R"(names the class '{0}', which this program lacks. Give the Predictor App().add<{0}>("{0}"){1}.)",
          name->text,
          section == "model"
              ? ""
              : fmt::format(R"(. If it has no part in predicting, override {{{{"{}", "null"}}}})",
                            section))));
    }
  });
}

void keep_to_itself(TrainerOptions& options) {
  if (options.devices.indices().size() != 1) options.devices = 1;
  options.join_job = options.handle_signals = false;
  options.logger = options.enable_checkpointing = false;
  options.enable_progress_bar = options.enable_model_summary = false;
}

}  // namespace

SavedModel SavedModel::open(const Predictor::Source& source, const Catalog& catalog,
                            const Catalog& built_in, const Overrides& overrides, MakeModule make) {
  const Arguments arguments = arguments_for("predict", overrides);
  const auto* path = std::get_if<std::filesystem::path>(&source);
  FoundCheckpoint checkpoint = path != nullptr
                                   ? checkpoint_in_file(*path, arguments)
                                   : FoundCheckpoint{"the snapshot", std::get<State>(source)};
  Node tree = config_for_prediction(checkpoint, path != nullptr);
  const auto saved_has = [saved = tree](const std::string& word) { return has_value(saved, word); };
  merge_config(tree, arguments.config);
  // A config among the overrides has a section for training too.
  for (const char* section : {"optimizer", "lr_scheduler", "ckpt_path"}) tree.set(section, {});
  if (make) tree.set("model", {});
  if (Node* trainer = tree.find("trainer")) {
    std::erase_if(trainer->children, [](const Node& entry) { return entry.key == "logger"; });
    if (Node* callbacks = trainer->find("callbacks"))
      drop_idle_callbacks(*callbacks, catalog, built_in);
  }
  require_saved_classes(tree, catalog);

  Config config(tree, catalog);
  if (!make && !config.model) {
    throw InputError(fmt::format(
        "{}: has no config that names its model, as after a Trainer that was built in C++. Give "
        "the "
        R"(Predictor a function that builds the module, or overrides such as {{{{"config", "run.yaml"}}}}.)",
        checkpoint.path.string()));
  }
  if (!make) make = [model = config.model.value()] { return model.build(); };
  keep_to_itself(config.trainer);
  RunOptions run = config.run_options();
  run.ckpt_path = checkpoint.path;
  run.config_facts = std::make_shared<ConfigFacts>(ConfigFacts{saved_has, catalog.metrics});
  // Otherwise the model would be reported as changed.
  if (!config.model) checkpoint.state.erase("settings.model.class_path");
  return {std::move(checkpoint), std::move(config), std::move(run), std::move(make)};
}

}  // namespace fulmen::detail
