#pragma once

#include <fulmen/data/fixed_options.h>
#include <fulmen/models/gpt_shape.h>
#include <fulmen/models/language_model.h>

namespace fulmen {

namespace detail {
class Transformer;
}

/// What is left unset is the pretrained model's, or else that of a small model of bytes.
struct GptOptions {
  std::optional<std::filesystem::path> pretrained;
  std::optional<int64_t> vocab_size;
  std::optional<int64_t> block_size;
  std::optional<int64_t> n_layer;
  std::optional<int64_t> n_head;
  std::optional<int64_t> n_embd;
  double dropout = 0;
  bool bias = true;
  std::optional<std::string> activation;
  SamplingOptions sampling;
  MetricSetOptions scores;

  void describe(Schema& schema);
};

/// GPT-2's architecture, with its output layer tied to the token embedding. Its own optimizer is
/// AdamW, with weight decay on matrices only.
class Gpt : public detail::LanguageModel, public detail::HasFixedOptions {
 public:
  using Options = GptOptions;
  explicit Gpt(const Options& options = {});

  void setup(Context& context, Stage stage) override;
  bool reads_last_gradients() const override { return false; }
  std::vector<detail::FixedOption> fixed_options() const override {
    return {detail::FixedOption::of("n_head", shape_.n_head),
            detail::FixedOption::of("activation", shape_.activation)};
  }
  bool is_pretrained() const { return pretrained_.has_value(); }

  /// Writes `config.json` and `model.safetensors`, which `transformers` loads as GPT2LMHeadModel.
  void save_pretrained(const std::filesystem::path& folder) const;

 private:
  Gpt(const Options& options, const detail::GptShape& shape);

  OutputLayer output_layer(const at::Tensor& tokens) final;

  std::optional<std::filesystem::path> pretrained_;
  detail::GptShape shape_;
  int64_t block_size_;
  std::shared_ptr<detail::Transformer> transformer_;
};

}  // namespace fulmen
