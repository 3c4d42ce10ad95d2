#include <fmt/format.h>
#include <fulmen/callbacks/lora_weights.h>
#include <fulmen/cli/export.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/peft_folder.h>
#include <fulmen/cli/transformers_folder.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/has_tokenizer.h>
#include <fulmen/models/exported/archive.h>
#include <fulmen/models/exported/exported.h>
#include <fulmen/models/gpt.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/data_metadata.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>
#include <fulmen/trainer/checkpoint/trained_with.h>
#include <fulmen/trainer/weights.h>

#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

void keep_typed_values(Node& map) {
  for (Node& entry : map.children) {
    if (entry.is_map()) keep_typed_values(entry);
  }
  std::erase_if(map.children, [](const Node& entry) {
    return entry.is_map() ? entry.children.empty() : !entry.where.is_command_line();
  });
}

FoundCheckpoint checkpoint_to_export(Node given, const Catalog& catalog,
                                     const std::vector<fs::path>& run_dirs) {
  // The `ckpt_path` in a run's saved config is where that run started, not what it has trained.
  const Node* path = given.find("ckpt_path");
  if (path == nullptr || path->is_null() || (!path->where.is_command_line() && !search_word(*path)))
    throw OptionError("ckpt_path",
                      "is required on the command line. Pass --ckpt_path FILE, last or best.");
  const std::string path_text = path->text;
  // The classes that trained the weights may be another program's.
  Node root = nearest_node(given, "trainer.default_root_dir");
  for (const char* section : {"trainer", "model", "data", "optimizer", "lr_scheduler"})
    given.set(section, {});
  if (root.is_scalar()) set_option(given, "trainer.default_root_dir", std::move(root));
  const Config config(given, catalog);
  auto found = find_checkpoint(config.ckpt_path.value(), run_dirs, Contents::weights);
  if (!found) {
    throw OptionError(
        "ckpt_path", fmt::format("is '{}', but {} holds no checkpoint of this config. Name a file.",
                                 path_text, config.trainer.default_root_dir.string()));
  }
  refuse_fallback(*found);
  return std::move(*found);
}

// Prefers the checkpoint's config to a config file, which lacks the options that were given on the
// command line for training, such as n_head.
Config model_config(Node given, const FoundCheckpoint& checkpoint, const Catalog& catalog,
                    bool with_data = false) {
  Node tree = Node::map(given.where);
  if (checkpoint.state.contains("config")) {
    Node saved = saved_config(checkpoint);
    follow_moved_file(saved, checkpoint.path);
    merge_config(tree, std::move(saved));
    keep_typed_values(given);
  }
  merge_config(tree, std::move(given));
  const bool has_base = needs_base(checkpoint.state.part("model"));
  std::erase_if(tree.children, [&](const Node& section) {
    const bool gives_base = section.key.starts_with("weights_") || section.key == "seed_everything";
    return section.key != "model" && !(section.key == "data" && with_data) &&
           !(gives_base && has_base);
  });
  return {tree, catalog};
}

// The config is read only for what needs it, since its classes may be another program's.
class TrainedModel {
 public:
  TrainedModel(Node tree, const Catalog& catalog, const std::vector<fs::path>& run_dirs)
      : checkpoint(checkpoint_to_export(tree, catalog, run_dirs)),
        tree_(std::move(tree)),
        catalog_(catalog) {}

  const Config& config() {
    if (!config_) config_.emplace(model_config(tree_, checkpoint, catalog_));
    return *config_;
  }

  /// The model with its weights from before training. Null if the config names no model.
  Module* module() {
    if (module_ || !config().model) return module_.get();
    seed_everything(config().seed);
    module_ = config().model->build();
    check(*module_, "model");
    if (const auto data = module_->parameters().empty() ? restored_data() : nullptr)
      module_->configure_for_data(data->data_info());
    if (const auto& path = config().weights_path) {
      // An earlier run's adapters are no part of the base.
      load_weights(*module_, without_adapters(read_weights(*path, config().weights_prefix)), *path,
                   config().weights_strict);
    }
    return module_.get();
  }

  /// The checkpoint's weights, and the base model's for the frozen ones that it leaves out.
  State whole_weights() {
    State weights = checkpoint.state.part("model");
    if (needs_base(weights)) {
      if (module() == nullptr)
        throw OptionError("model",
                          "is needed for the frozen weights, which the checkpoint leaves out. Pass "
                          "--config FILE.");
      weights = with_base(weights, *module(), checkpoint.path);
    }
    return weights;
  }

  void check(const Stateful& owner, const std::string& section) const {
    check_fixed_options(checkpoint.state, owner, section,
                        {FixedOption::Kind::value, FixedOption::Kind::content});
  }

  std::string class_of(const std::string& section) const {
    const std::string key = section + ".class_path";
    return checkpoint.state.contains("settings." + key) ? checkpoint.state.text("settings." + key)
                                                        : nearest_node(tree_, key).text;
  }
  bool is_named(std::string_view model) const { return class_of("model") == model; }

  /// Null for data that prepares no inputs, whose files or class may well be missing here.
  std::unique_ptr<DataModule> preprocessing() {
    const std::set<std::string> known = {"ChatData", "ImageFolderData", "PromptAnswerData",
                                         "TextClassificationData", "TextData"};
    std::unique_ptr<DataModule> data = known.contains(class_of("data")) ? restored_data() : nullptr;
    if (data) check(*data, "data");
    return data;
  }

  const FoundCheckpoint checkpoint;

 private:
  std::unique_ptr<DataModule> restored_data() {
    const Config whole = model_config(tree_, checkpoint, catalog_, /*with_data=*/true);
    if (!whole.data) return nullptr;
    std::unique_ptr<DataModule> data = whole.data->build();
    const SafetensorsFile file(checkpoint.path);
    data->load_state_dict(read_checkpoint(file, Contents::for_evaluation).part("data"));
    return data;
  }

  Node tree_;
  const Catalog& catalog_;
  std::optional<Config> config_;
  std::unique_ptr<Module> module_;
};

[[noreturn]] void refuse_submodule(const std::string& submodule, const State& weights) {
  std::set<std::string> starts;
  for (const auto& [name, tensor] : weights.tensors())
    starts.insert(name.substr(0, name.find('.')));
  throw OptionError("submodule",
                    fmt::format("is '{}', which does not hold what is to be written. {}", submodule,
                                suggest(submodule, {starts.begin(), starts.end()})));
}

void write_plain_weights(TrainedModel& trained, const ExportOptions& options) {
  const State weights = with_adapters_merged(trained.whole_weights());
  State file = options.submodule.empty() ? weights : weights.part(options.submodule);
  if (file.empty() && !weights.empty()) refuse_submodule(options.submodule, weights);
  file.set_text("format", "pt");
  file.merge(metadata_of_data(trained.checkpoint.state));
  create_folder(options.output.parent_path());
  write_safetensors(options.output, file);
}

void write_archive(TrainedModel& trained, const fs::path& output) {
  const auto* exported = dynamic_cast<const Exported*>(trained.module());
  if (exported == nullptr) {
    throw OptionError("output",
                      "names a .pt2 file, which takes a config whose model is Exported. For plain "
                      "weights, end the name in .safetensors.");
  }
  create_folder(output.parent_path());
  write_archive_with_weights(exported->path(), with_adapters_merged(trained.whole_weights()),
                             output);
}

// A missing base model is no error, since the adapters can be written without naming it.
PretrainedBase base_of(TrainedModel& trained, const std::string& submodule) {
  PretrainedBase base;
  try {
    if (trained.is_named("Exported"))
      base = dynamic_cast<const Exported&>(*trained.module()).pretrained_base();
    if (trained.is_named("Gpt")) {
      base = {"", nearest_node(trained.config().to_tree(), "model.pretrained").text,
              "GPT2LMHeadModel", "transformers"};
    }
  } catch (const InputError& error) {
    note(
        fmt::format("note: the folder will not name its base for AutoPeftModel: {}", error.what()));
  }
  return base.submodule == submodule ? base : PretrainedBase{submodule};
}

void write_adapters(TrainedModel& trained, const ExportOptions& options) {
  State weights = trained.checkpoint.state.part("model");
  std::optional<LoraLayout> layout = lora_layout_of(weights);
  if (!layout)
    throw OptionError("adapters",
                      "is true, but the checkpoint was not trained with Lora. Leave it out.");
  const PretrainedBase base = base_of(trained, options.submodule);
  if (!layout->saved_modules.empty() || base.has_task_head()) weights = trained.whole_weights();
  add_modules_that_peft_loads(*layout, weights, base);
  const std::string prefix = options.submodule.empty() ? "" : options.submodule + ".";
  write_peft_folder(options.output, weights, *layout, base, [&](const std::string& name) {
    if (!name.starts_with(prefix)) refuse_submodule(options.submodule, weights);
    return (trained.is_named("Gpt") ? "transformer." : "") + name.substr(prefix.size());
  });
}

void write_for_transformers(TrainedModel& trained, const fs::path& folder) {
  if (const auto* exported = dynamic_cast<const Exported*>(trained.module())) {
    return write_transformers_folder(folder, *exported,
                                     with_adapters_merged(trained.whole_weights()),
                                     trained.preprocessing().get());
  }
  const auto* gpt = dynamic_cast<const Gpt*>(trained.module());
  if (gpt == nullptr) {
    throw OptionError(
        "output",
        "names a folder for transformers, which takes a config whose model is Exported or Gpt. For "
        "plain weights, end the name in .safetensors; for LoRA's adapters, pass --adapters true.");
  }
  load_weights(*gpt, with_adapters_merged(trained.whole_weights()), trained.checkpoint.path);
  const std::unique_ptr<DataModule> data = trained.preprocessing();
  gpt->save_pretrained(folder);
  if (const auto* text = dynamic_cast<const HasTokenizer*>(data.get()))
    text->save_tokenizer(folder);
}

}  // namespace

void ExportOptions::describe(Schema& schema) {
  schema
      .field("output", output,
             "A new .safetensors file for plain weights, a new .pt2 file, or a new folder for "
             "transformers or peft")
      .required();
  schema.field("adapters", adapters,
               "Write LoRA's adapters alone, as a folder for peft, and do not merge them");
  schema.field("submodule", submodule,
               "Write only this part of the model, with the names that it has by itself");
}

void export_weights(Node tree, const Catalog& catalog, const std::vector<fs::path>& run_dirs) {
  ExportOptions options;
  take_options(tree, schema_of(options));
  if (options.submodule.ends_with('.')) options.submodule.pop_back();
  const fs::path& output = options.output;
  if (fs::exists(output) && !fs::is_empty(output)) {
    throw OptionError("output", fmt::format("names '{}', which is there already. Remove it, or "
                                            "choose another name.",
                                            output.string()));
  }
  const std::string extension = lowercase(output.extension().string());
  const std::set<std::string> other_formats = {".bin", ".ckpt", ".gguf",      ".onnx",
                                               ".pt",  ".pth",  ".safetensor"};
  if (other_formats.contains(extension))
    throw OptionError("output",
                      "names a format that fulmen does not write. End it in .safetensors.");
  const bool is_plain = extension == ".safetensors";
  if (options.adapters && (is_plain || extension == ".pt2"))
    throw OptionError("output",
                      "names a file, and peft reads adapters from a folder. Name a folder.");
  if (!options.submodule.empty() && !is_plain && !options.adapters)
    throw OptionError("submodule", "is for a .safetensors file, or for adapters. Leave it out.");
  TrainedModel trained(std::move(tree), catalog, run_dirs);
  if (options.adapters) {
    write_adapters(trained, options);
  } else if (is_plain) {
    write_plain_weights(trained, options);
  } else if (extension == ".pt2") {
    write_archive(trained, output);
  } else {
    write_for_transformers(trained, output);
  }
  print(printable(fmt::format("The {} of {} are in the {} {}",
                              options.adapters ? "adapters" : "weights", trained.checkpoint.label(),
                              fs::is_directory(output) ? "folder" : "file", output.string())));
}

}  // namespace fulmen::detail
