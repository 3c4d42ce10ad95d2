#include <fmt/format.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/own_runs.h>
#include <fulmen/cli/saved_model.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/console.h>
#include <fulmen/core/formats/torch_file.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>

#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRootOption = "trainer.default_root_dir";

FoundCheckpoint searched(const fs::path& word, Arguments arguments, const Node* earlier) {
  Node config = earlier != nullptr ? *earlier : Node::map();
  merge_config(config, arguments.config);
  config.set("ckpt_path", Node::string(word.string()));
  arguments.config = config;
  auto found = find_checkpoint(word, own_runs(arguments), Contents::for_evaluation);
  if (!found) {
    throw InputError(fmt::format(
        R"("{}" finds no checkpoint in the version_N folders of {}. Name a file, or override {}.)",
        word.string(), root_of(config).string(), kRootOption));
  }
  refuse_fallback(*found);
  note("Loaded " + found->label());
  return std::move(*found);
}

FoundCheckpoint named(const fs::path& given) {
  const fs::path path = Codec<fs::path>::read(Node::string(given, Location::command_line()));
  if (std::error_code unreadable; fs::is_directory(path, unreadable)) {
    throw InputError(
        fmt::format("{}: is a folder. Name a file, such as a run's checkpoints/last.safetensors.",
                    path.string()));
  }
  if (is_torch_file(path) || !is_checkpoint(SafetensorsFile(path))) {
    throw InputError(fmt::format(
        "{}: holds weights alone, from which no model can be built. Name a run's checkpoint; "
        "ModelCheckpoint's save_weights_only writes small ones.",
        path.string()));
  }
  return find_checkpoint(path, {}, Contents::for_evaluation).value();
}

Node lineage_of(const FoundCheckpoint& checkpoint, Node tree) {
  std::erase_if(tree.children,
                [](const Node& entry) { return entry.key != "model" && entry.key != "data"; });
  const fs::path run = checkpoint.path.parent_path().parent_path();
  if (const std::string saved = std::string("settings.") + kRootOption;
      run.filename().string().starts_with("version_")) {
    set_option(tree, kRootOption, Node::string(run.parent_path()));
  } else if (checkpoint.state.contains(saved)) {
    set_option(tree, kRootOption, Node::string(checkpoint.state.text(saved)));
  }
  return tree;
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

SavedModel SavedModel::open(const Predictor::Source& source, const Request& request,
                            const Catalog& built_in, const Node* earlier) {
  const auto& [catalog, arguments, own_make] = request;
  MakeModule make = own_make;
  const auto* path = std::get_if<fs::path>(&source);
  FoundCheckpoint checkpoint = path == nullptr
                                   ? FoundCheckpoint{"the snapshot", std::get<State>(source)}
                               : is_search_word(*path) ? searched(*path, arguments, earlier)
                                                       : named(*path);
  Node tree = config_for_prediction(checkpoint, path != nullptr);
  Node lineage = lineage_of(checkpoint, tree);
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
        "the Predictor a function that builds the module, or overrides such as {}.",
        checkpoint.path.string(), R"({{"config", "run.yaml"}})"));
  }
  if (!make) make = [model = config.model.value()] { return model.build(); };
  keep_to_itself(config.trainer);
  RunOptions run = config.run_options();
  run.ckpt_path = checkpoint.path;
  run.config_facts = std::make_shared<ConfigFacts>(ConfigFacts{saved_has, catalog.metrics});
  // What the program overrides is meant, and is not to be reported for each module that is built.
  checkpoint.state.erase("settings.model.class_path");
  std::erase_if(run.settings, [](const auto& entry) {
    return entry.first.starts_with("model.") || entry.first.ends_with(".tokenizer");
  });
  return {std::move(checkpoint), std::move(config), std::move(run), std::move(make),
          std::move(lineage)};
}

}  // namespace fulmen::detail
