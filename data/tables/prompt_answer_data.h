#pragma once

#include <fulmen/data/tables/table_module.h>
#include <fulmen/data/tables/token_options.h>

namespace fulmen {

namespace detail {
class Tokenizer;
}

struct PromptAnswerDataOptions {
  std::optional<std::filesystem::path> path;
  std::string prompt = "prompt";
  std::string answer = "answer";
  /// "{prompt}" stands for the row's.
  std::string prompt_template = "{prompt}";
  /// Unset, it is the tokenizer's `eos_token`.
  std::optional<std::string> answer_end;
  TokenOptions tokens;
  TableSplitOptions split;
  TableFormatOptions format;
  DataLoaderOptions loader = {.batch_size = 8, .shuffle = true};

  void describe(Schema& schema);
};

/// Prompts with their answers, from a table or JSON Lines. Only an answer's tokens have labels.
/// A batch has "input_ids", "attention_mask" and "labels" for a model of transformers, and "x" and
/// "y" for fulmen's own. Prediction has one batch for each prompt.
class PromptAnswerData : public detail::TableModule {
 public:
  using Options = PromptAnswerDataOptions;
  explicit PromptAnswerData(const Options& options);

  DataInfo data_info() override { return {.weighs_tokens = true}; }
  /// The text of a prediction's "tokens".
  std::optional<std::string> render(const Batch& prediction) const override;
  std::vector<detail::FixedOption> fixed_options() const override;

 private:
  std::vector<std::string> input_columns(const detail::Table& /*table*/,
                                         const std::vector<int64_t>& /*rows*/) override {
    return {options_.prompt};
  }
  bool was_trained_on(const std::shared_ptr<const detail::Table>& table,
                      const std::vector<int64_t>& rows, const State& state) override;
  detail::TableRequest request(detail::Split split) const override;
  std::shared_ptr<const Dataset> dataset_of(detail::TableRows rows) override;
  DataLoaderOptions loader_options(detail::Split split) const override;
  std::vector<int32_t> prompt_ids(std::string_view prompt);

  Options options_;
  std::shared_ptr<detail::Tokenizer> tokenizer_;
  std::vector<int32_t> end_ids_;
};

}  // namespace fulmen
