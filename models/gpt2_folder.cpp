#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/json_file.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/models/gpt2_folder.h>
#include <fulmen/trainer/weights.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBodyPrefix = "transformer.";

// Its linear layers keep their weights as [in, out].
at::Tensor in_other_layout(const std::string& name, const at::Tensor& tensor) {
  return name.starts_with("h.") && tensor.dim() == 2 ? tensor.t() : tensor;
}

GptShape shape_in(const Json& config, const fs::path& path) {
  const auto refuse = [&](const std::string& key, std::string_view wanted) {
    throw InputError(fmt::format("{}: '{}' is {}, and Gpt needs {}. Use a GPT-2 model.",
                                 path.string(), key, config.value(key, Json()).dump(), wanted));
  };
  if (config.value("model_type", "gpt2") != "gpt2") refuse("model_type", "gpt2");
  for (const auto& [key, usual] : {std::pair{"scale_attn_weights", true},
                                   {"scale_attn_by_inverse_layer_idx", false},
                                   {"add_cross_attention", false},
                                   {"tie_word_embeddings", true}}) {
    if (config.value(key, usual) != usual) refuse(key, usual ? "true" : "false");
  }
  // The defaults are those of GPT2Config.
  const auto size = [&](const char* key, int64_t usual) {
    const Json value = config.value(key, Json());
    if (value.is_null()) return usual;
    if (!value.is_number_integer() || value < 1 || value > (1 << 24))
      refuse(key, "a whole number from 1 to 16777216");
    return value.get<int64_t>();
  };
  GptShape shape{.vocab_size = size("vocab_size", 50257),
                 .n_positions = size("n_positions", 1024),
                 .n_layer = size("n_layer", 12),
                 .n_head = size("n_head", 12),
                 .n_embd = size("n_embd", 768),
                 .layer_norm_epsilon = config.value("layer_norm_epsilon", 1e-5),
                 .activation = config.value("activation_function", "gelu_new")};
  shape.n_inner = size("n_inner", 4 * shape.n_embd);
  if (shape.n_embd % shape.n_head != 0) refuse("n_embd", "a multiple of n_head");
  if (shape.activation == "gelu_pytorch_tanh" || shape.activation == "gelu_fast")
    shape.activation = "gelu_new";
  if (shape.activation != "gelu_new" && shape.activation != "gelu")
    refuse("activation_function", "gelu_new or gelu");
  return shape;
}

}  // namespace

GptShape read_gpt2_shape(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (!fs::exists(path)) {
    throw OptionError(
        "pretrained",
        fmt::format(
            "names '{}', which {}. Pass --model.pretrained FOLDER, after a download such as: hf "
            "download distilbert/distilgpt2 config.json model.safetensors tokenizer.json "
            "tokenizer_config.json --local-dir FOLDER",
            folder.string(), fs::exists(folder) ? "holds no config.json" : "does not exist"));
  }
  GptShape shape;
  with_json_file(path, [&](const Json& config) { shape = shape_in(config, path); });
  return shape;
}

fs::path gpt2_weights_file(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "pytorch_model.bin"}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  throw OptionError(
      "pretrained",
      fmt::format("names '{}', which holds no model.safetensors. Download it, or save "
                  "the model as a single file.",
                  folder.string()));
}

State read_gpt2_weights(const fs::path& file) {
  const State stored = read_weights(file);
  State weights;
  for (const auto& [full_name, tensor] : stored.tensors()) {
    const std::string name =
        full_name.substr(full_name.starts_with(kBodyPrefix) ? kBodyPrefix.size() : 0);
    // Older files hold the causal mask.
    if (!name.ends_with(".attn.bias") && !name.ends_with(".attn.masked_bias"))
      weights.set_tensor(name, in_other_layout(name, tensor));
  }
  if (!weights.contains("lm_head.weight")) return weights;
  // It is the token embedding, under a second name.
  if (!weights.contains("wte.weight"))
    weights.set_tensor("wte.weight", weights.tensor("lm_head.weight"));
  if (!weights.tensor("lm_head.weight")
           .to(at::kFloat)
           .equal(weights.tensor("wte.weight").to(at::kFloat))) {
    throw InputError(fmt::format(
        "{}: has an output layer that is not its token embedding. Use a model that ties the two.",
        file.string()));
  }
  weights.erase("lm_head.weight");
  return weights;
}

void write_gpt2_folder(const fs::path& folder, const GptShape& shape, const State& weights,
                       const std::optional<fs::path>& original) {
  Json config = {{"bos_token_id", nullptr},
                 {"eos_token_id", nullptr},
                 {"attn_pdrop", shape.dropout},
                 {"embd_pdrop", shape.dropout},
                 {"resid_pdrop", shape.dropout}};
  if (original) with_json_file(*original / "config.json", [&](const Json& own) { config = own; });
  config.erase("torch_dtype");
  config.update({{"model_type", "gpt2"},
                 {"architectures", Json::array({"GPT2LMHeadModel"})},
                 {"dtype", "float32"},
                 {"vocab_size", shape.vocab_size},
                 {"n_positions", shape.n_positions},
                 {"n_layer", shape.n_layer},
                 {"n_head", shape.n_head},
                 {"n_embd", shape.n_embd},
                 {"n_inner", shape.n_inner},
                 {"layer_norm_epsilon", shape.layer_norm_epsilon},
                 {"activation_function", shape.activation}});
  State file;
  file.set_text("format", "pt");
  for (const auto& [name, tensor] : weights.tensors()) {
    const std::string full_name = std::string(kBodyPrefix) + name;
    file.set_tensor(full_name, in_other_layout(name, tensor.detach().to(at::kFloat)));
    if (!shape.bias && name != "wte.weight" && name != "wpe.weight")
      file.set_tensor(full_name.substr(0, full_name.rfind('.')) + ".bias",
                      at::zeros({tensor.size(0)}));
  }
  create_folder(folder);
  write_safetensors(folder / "model.safetensors", file);
  write_file_atomically(folder / "config.json", {config.dump(2), "\n"});
}

}  // namespace fulmen::detail
