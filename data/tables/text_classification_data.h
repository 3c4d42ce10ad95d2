#pragma once

#include <fulmen/data/has_tokenizer.h>
#include <fulmen/data/tables/table_module.h>
#include <fulmen/data/tables/token_options.h>

namespace fulmen {

namespace detail {
class Tokenizer;
}

struct TextClassificationDataOptions {
  /// Prediction from a checkpoint needs none.
  std::optional<std::filesystem::path> path;
  std::string text = "text";
  std::optional<std::string> text_pair;
  std::string target = "label";
  std::optional<std::string> id_column;
  TokenOptions tokens;
  TargetOptions labels;
  TableSplitOptions split;
  TableFormatOptions format;
  DataLoaderOptions loader = {.batch_size = 16, .shuffle = true};

  void describe(Schema& schema);
};

/// Labelled texts from a table or JSON Lines. A batch has the names that transformers uses:
/// "input_ids", "attention_mask", "token_type_ids" and "labels".
class TextClassificationData : public detail::TableModule, public detail::HasTokenizer {
 public:
  using Options = TextClassificationDataOptions;
  explicit TextClassificationData(const Options& options);
  std::vector<detail::FixedOption> fixed_options() const override;
  void save_tokenizer(const std::filesystem::path& folder) const override;
  std::optional<std::string> text_of_token(int64_t id) const override;

 private:
  std::vector<std::string> input_columns(const detail::Table& table,
                                         const std::vector<int64_t>& rows) override;
  detail::TableRequest request(detail::Split split) const override;
  std::shared_ptr<const Dataset> dataset_of(detail::TableRows rows) override;
  std::optional<Row> row_of_text(const std::string& text) const override {
    return Row{{options_.text, text}};
  }

  Options options_;
  std::shared_ptr<detail::Tokenizer> tokenizer_;
};

}  // namespace fulmen
