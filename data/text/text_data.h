#pragma once

#include <fulmen/data/built_in_data.h>
#include <fulmen/data/has_tokenizer.h>
#include <fulmen/data/text/text_holdout.h>

namespace fulmen {

namespace detail {
class Tokenizer;
}  // namespace detail

struct TextDataOptions {
  /// Prediction needs none.
  std::optional<std::filesystem::path> path;
  std::vector<std::string> exclude;
  std::optional<std::filesystem::path> tokenizer;
  int64_t block_size = 64;
  double val_fraction = 0.1;
  std::vector<std::string> prompts = {"\n"};
  DataLoaderOptions loader = {.batch_size = 16, .shuffle = true};
  bool allow_overlap = false;

  void describe(Schema& schema);
};

/// Text for a language model, in a tokenizer's tokens, or else with each byte of its UTF-8 as one.
/// In a batch, "x" holds blocks of tokens and "y" the token that follows each.
///
/// Validation and test cover every token of the last `val_fraction` once; the targets that pad the
/// last block are `kIgnoredTarget`. Prediction has one batch for each prompt.
class TextData : public detail::BuiltInData, public detail::HasTokenizer {
 public:
  using Options = TextDataOptions;
  /// The target that LibTorch's cross-entropy ignores by default.
  static constexpr int64_t kIgnoredTarget = -100;

  explicit TextData(const Options& options);

  void setup(Stage stage) override;
  std::optional<DataLoader> test_dataloader() override { return val_dataloader(); }
  DataInfo data_info() override { return {.has_next_tokens = true}; }
  /// The text of a prediction's "tokens".
  std::optional<std::string> render(const Batch& prediction) const override;

  bool encode_texts(std::span<const std::string> texts, detail::TakeBatch take) override;

  State state_dict() const override { return holdout_.state_dict(); }
  void load_state_dict(const State& state) override { load_split(state); }
  void load_split(const State& state) override { holdout_.load_state_dict(state); }
  std::vector<detail::FixedOption> fixed_options() const override;

  const Options& options() const { return options_; }
  /// Writes the files of a tokenizer that gives `transformers` the same tokens, bytes or not.
  void save_tokenizer(const std::filesystem::path& folder) const override;
  std::optional<std::string> text_of_token(int64_t id) const override;

 private:
  detail::TextHoldout::Text read_text();
  at::Tensor tokens_of(const std::string& prompt);
  std::optional<DataLoader> loader_of(detail::Split split) override;

  Options options_;
  std::shared_ptr<detail::Tokenizer> tokenizer_;
  std::shared_ptr<const detail::TokenSource> corpus_;
  int64_t bytes_ = 0;
  detail::TextHoldout holdout_;
};

}  // namespace fulmen
