#include <fmt/format.h>
#include <fulmen/cli/export.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text_data.h>
#include <fulmen/formats/safetensors.h>
#include <fulmen/models/gpt.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/weights.h>
#include <fulmen/yaml/overrides.h>

#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

bool is_typed(const Node& value) { return value.where.label == "command line"; }

void keep_typed_values(Node& map) {
  for (Node& entry : map.children) {
    if (entry.is_map()) keep_typed_values(entry);
  }
  std::erase_if(map.children, [](const Node& entry) {
    return entry.is_map() ? entry.children.empty() : !is_typed(entry);
  });
}

FoundCheckpoint checkpoint_to_export(Node given, const Catalog& catalog) {
  // The one in a run's saved config is what that run started from.
  const Node* path = given.find("ckpt_path");
  if (path == nullptr || path->is_null() || (!is_typed(*path) && !search_word(*path)))
    throw OptionError("ckpt_path",
                      "is required on the command line. Pass --ckpt_path FILE, last or best.");
  const std::string path_text = path->text;
  // The classes that trained the weights may be another program's.
  Node root = nearest_node(given, "trainer.default_root_dir");
  for (const char* section : {"trainer", "model", "data", "optimizer", "lr_scheduler"})
    given.set(section, {});
  if (root.is_scalar()) set_option(given, "trainer.default_root_dir", std::move(root));
  const Config config(given, catalog);
  auto found =
      find_checkpoint(config.ckpt_path.value(), config.trainer.default_root_dir, Contents::weights);
  if (!found) {
    throw OptionError("ckpt_path",
                      fmt::format("is '{}', but {} holds no checkpoint. Name a file.", path_text,
                                  config.trainer.default_root_dir.string()));
  }
  for (const std::string& problem : found->passed_over) warn(printable(problem));
  return std::move(*found);
}

// As they were trained: a config file lacks what was then typed beside it, such as n_head.
Config model_and_tokenizer(Node given, const FoundCheckpoint& checkpoint, const Catalog& catalog) {
  Node tree = Node::map(given.where);
  if (checkpoint.state.contains("config")) {
    Node saved = saved_config(checkpoint);
    follow_moved_file(saved, checkpoint.path);
    merge_config(tree, std::move(saved));
    keep_typed_values(given);
  }
  merge_config(tree, std::move(given));
  const Node* data_class = nearest_node(tree, "data").find("class_path");
  const bool has_text = data_class != nullptr && lowercase(data_class->text).ends_with("textdata");
  std::erase_if(tree.children, [&](const Node& section) {
    return section.key != "model" && (section.key != "data" || !has_text);
  });
  // The text may be gone by now.
  if (has_text) set_option(tree, "data.path", {});
  return {tree, catalog};
}

void write_for_transformers(const Config& config, const FoundCheckpoint& checkpoint,
                            const fs::path& folder) {
  const auto module = config.model ? config.model->build() : nullptr;
  const auto* gpt = dynamic_cast<const Gpt*>(module.get());
  if (gpt == nullptr) {
    throw OptionError(
        "output",
        "names a folder for transformers, which takes a config whose model is Gpt. For "
        "plain weights, end the name in .safetensors.");
  }
  load_weights(*gpt, checkpoint.state.part("model"), checkpoint.path);
  const auto data = config.data ? config.data->build() : nullptr;
  gpt->save_pretrained(folder);
  if (const auto* text = dynamic_cast<const TextData*>(data.get())) text->save_tokenizer(folder);
}

}  // namespace

void ExportOptions::describe(Schema& schema) {
  schema
      .field("output", output,
             "A new .safetensors file for plain weights, or a new folder for transformers")
      .required();
}

void export_weights(Node tree, const Catalog& catalog) {
  ExportOptions options;
  take_options(tree, schema_of(options));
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
  const FoundCheckpoint checkpoint = checkpoint_to_export(tree, catalog);
  if (extension == ".safetensors") {
    State file = checkpoint.state.part("model");
    file.set_text("format", "pt");
    create_folder(output.parent_path());
    write_safetensors(output, file);
  } else {
    write_for_transformers(model_and_tokenizer(std::move(tree), checkpoint, catalog), checkpoint,
                           output);
  }
  print(printable(fmt::format("The weights of {} are in the {} {}", checkpoint.label(),
                              fs::is_directory(output) ? "folder" : "file", output.string())));
}

}  // namespace fulmen::detail
