#pragma once

#include <fulmen/data/tables/answer_table.h>
#include <fulmen/data/tables/chat_columns.h>

namespace fulmen {

namespace detail {
class ChatEncoder;
}

struct ChatDataOptions {
  std::optional<std::filesystem::path> path;
  /// Unset, the columns are found by their usual names.
  detail::ChatColumns::Named columns;
  /// A file of Jinja, or a tokenizer's folder. Unset, it is the tokenizer's own.
  std::optional<std::filesystem::path> chat_template;
  /// A value that is JSON counts as what it says, and any other as text.
  std::map<std::string, std::string> template_arguments;
  TokenOptions tokens = {.usual_length = 8192};
  TableSplitOptions split;
  TableFormatOptions format;
  DataLoaderOptions loader = {.batch_size = 8, .shuffle = true};

  void describe(Schema& schema);
};

/// Chats, written out by the model's own chat template. Only the assistant's turns have labels.
/// Batches are like `PromptAnswerData`'s. Prediction has one for each chat, up to its last answer.
class ChatData : public detail::AnswerTable {
 public:
  using Options = ChatDataOptions;
  explicit ChatData(const Options& options);

  std::vector<detail::FixedOption> fixed_options() const override;
  void serve_encoder_decoder() override;
  std::vector<int64_t> answer_end() const override;
  void save_tokenizer(const std::filesystem::path& folder) const override;

 private:
  detail::TableRequest request(detail::Split split) const override;
  detail::Samples samples_in(const detail::Table& table,
                             const std::vector<double>& targets) override;
  std::shared_ptr<const Dataset> dataset_of(detail::TableRows rows) override;
  std::optional<Row> row_of_text(const std::string& text) const override;
  std::optional<Example> texts_of(const detail::Table& table, int64_t row) override;

  Options options_;
  std::shared_ptr<detail::ChatEncoder> encoder_;
};

}  // namespace fulmen
