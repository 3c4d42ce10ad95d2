#pragma once

#include <fulmen/data/tables/answer_table.h>
#include <fulmen/data/tables/prompt_template.h>

namespace fulmen {

struct PromptAnswerDataOptions {
  std::optional<std::filesystem::path> path;
  std::string prompt = "prompt";
  std::string answer = "answer";
  /// "{prompt}" stands for the row's, and any other column's name in braces for its cell.
  std::string prompt_template = "{prompt}";
  /// Columns that the template is meant to leave out, and names in braces that are meant as text.
  std::vector<std::string> not_filled;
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
class PromptAnswerData : public detail::AnswerTable {
 public:
  using Options = PromptAnswerDataOptions;
  explicit PromptAnswerData(const Options& options);

  std::vector<detail::FixedOption> fixed_options() const override;
  State state_dict() const override;
  void load_state_dict(const State& state) override;
  void serve_encoder_decoder() override;
  std::vector<int64_t> answer_end() const override { return {end_ids_.begin(), end_ids_.end()}; }
  void save_tokenizer(const std::filesystem::path& folder) const override;

 private:
  std::vector<std::string> input_columns(const detail::Table& table,
                                         const std::vector<int64_t>& /*rows*/) override {
    return template_.bind(table);
  }
  bool was_trained_on(const std::shared_ptr<const detail::Table>& table,
                      const std::vector<int64_t>& rows, const State& state) override;
  detail::TableRequest request(detail::Split split) const override;
  std::shared_ptr<const Dataset> dataset_of(detail::TableRows rows) override;
  std::optional<Row> row_of_text(const std::string& text) const override {
    return Row{{options_.prompt, text}};
  }
  std::optional<Example> texts_of(const detail::Table& table, int64_t row) override;
  std::vector<int32_t> prompt_ids(const std::string& text);
  /// With the tokenizer's special tokens around it, and cut to `most` as transformers cuts it.
  std::vector<int32_t> ids_in_template(std::string_view text, std::optional<int64_t> most);
  std::shared_ptr<const Dataset> dataset_for_encoder_decoder(const detail::TableRows& rows);

  Options options_;
  detail::PromptTemplate template_;
  std::vector<int32_t> end_ids_;
  bool serves_encoder_decoder_ = false;
};

}  // namespace fulmen
