#include <fmt/format.h>
#include <fulmen/cli/export.h>
#include <fulmen/cli/overrides.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text_data.h>
#include <fulmen/models/gpt.h>
#include <fulmen/trainer/checkpoint_search.h>
#include <fulmen/trainer/weights.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// The data may be gone by now, and the classes that trained the weights may be another program's.
Node needed_for_export(Node tree, bool builds_model) {
  Node root = nearest_node(tree, "trainer.default_root_dir");
  const Node* data_class = nearest_node(tree, "data").find("class_path");
  const bool has_text = data_class != nullptr && lowercase(data_class->text).ends_with("textdata");
  std::erase_if(tree.children, [&](const Node& section) {
    if (section.key == "model") return !builds_model;
    if (section.key == "data") return !builds_model || !has_text;
    return section.key == "trainer" || section.key == "optimizer" || section.key == "lr_scheduler";
  });
  if (root.is_scalar()) set_option(tree, "trainer.default_root_dir", std::move(root));
  if (tree.find("data") != nullptr) set_option(tree, "data.path", Node::scalar("/"));
  return tree;
}

struct Exported {
  State weights;
  fs::path source;
};

Exported weights_to_export(const Config& config) {
  const auto found = find_checkpoint(config.ckpt_path.value(), config.trainer.default_root_dir);
  if (!found) {
    throw OptionError("ckpt_path",
                      fmt::format("is 'last', but {} holds no checkpoint. Name a file.",
                                  config.trainer.default_root_dir.string()));
  }
  for (const std::string& problem : found->passed_over) warn(printable(problem));
  return {found->state.part("model"), found->path};
}

void write_for_transformers(const Config& config, const Exported& exported,
                            const fs::path& folder) {
  const auto module = config.model ? config.model->build() : nullptr;
  const auto* gpt = dynamic_cast<const Gpt*>(module.get());
  if (gpt == nullptr) {
    throw OptionError(
        "output",
        "names a folder for transformers, which takes a config whose model is Gpt. For "
        "plain weights, end the name in .safetensors.");
  }
  load_weights(*gpt, exported.weights, exported.source);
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
  // The one in a run's saved config is what that run started from.
  const Node* checkpoint = tree.find("ckpt_path");
  if (checkpoint == nullptr || checkpoint->is_null() ||
      (checkpoint->where.label != "command line" && !means_last(*checkpoint)))
    throw OptionError("ckpt_path",
                      "is required on the command line. Pass --ckpt_path FILE, or last.");
  const std::string extension = lowercase(output.extension().string());
  if (extension == ".pt" || extension == ".pth" || extension == ".bin" || extension == ".ckpt" ||
      extension == ".onnx")
    throw OptionError("output",
                      "names a format that fulmen does not write. End it in .safetensors.");
  const bool is_plain = extension == ".safetensors";
  const Config config(needed_for_export(std::move(tree), /*builds_model=*/!is_plain), catalog);
  const Exported exported = weights_to_export(config);
  if (is_plain) {
    State file;
    file.set_text("format", "pt");
    for (const auto& [name, tensor] : exported.weights.tensors()) file.set_tensor(name, tensor);
    create_folder(output.parent_path());
    write_safetensors(output, file);
  } else {
    write_for_transformers(config, exported, output);
  }
  print(printable(
      fmt::format("The weights of {} are in {}", exported.source.string(), output.string())));
}

}  // namespace fulmen::detail
