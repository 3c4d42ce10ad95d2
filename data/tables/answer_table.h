#pragma once

#include <fulmen/data/answer_data.h>
#include <fulmen/data/has_tokenizer.h>
#include <fulmen/data/tables/table_module.h>
#include <fulmen/data/tables/token_options.h>

namespace fulmen::detail {

class Tokenizer;

/// What the data modules of prompts and of chats share.
class AnswerTable : public TableModule, public AnswerData, public HasTokenizer {
 public:
  DataInfo data_info() override { return {.weighs_tokens = true}; }
  /// The text of a prediction's "answer" without special tokens, or else that of its "tokens".
  std::optional<std::string> render(const Batch& prediction) const override;
  std::vector<Example> examples(int64_t count) override;
  std::optional<std::string> text_of_token(int64_t id) const override;

 protected:
  template <class Options>
  explicit AnswerTable(const Options& options)
      : AnswerTable({options.path, options.split, options.format, options.loader},
                    options.tokens.tokenizer) {}

  std::shared_ptr<Tokenizer> tokenizer_;

 private:
  AnswerTable(const Setup& setup, const std::filesystem::path& tokenizer);

  /// A row's question and answer, unless it has no answer.
  virtual std::optional<Example> texts_of(const Table& table, int64_t row) = 0;
  std::shared_ptr<const Dataset> dataset_of(TableRows rows) override = 0;
  DataLoaderOptions loader_options(Split split) const override;

  DataLoaderOptions loader_;
};

}  // namespace fulmen::detail
