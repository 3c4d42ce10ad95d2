#include <ATen/ops/tensor.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/answer_table.h>
#include <fulmen/data/text/tokenizer.h>

namespace fulmen::detail {

AnswerTable::AnswerTable(const Setup& setup, const std::filesystem::path& tokenizer)
    : TableModule(setup),
      tokenizer_(std::make_shared<Tokenizer>(tokenizer)),
      loader_(setup.loader) {}

DataLoaderOptions AnswerTable::loader_options(Split split) const {
  DataLoaderOptions options = loader_;
  // Padding would come between a prompt and what is sampled after it.
  if (split == Split::predict) options.batch_size = 1;
  return options;
}

std::optional<std::string> AnswerTable::text_of_token(int64_t id) const {
  return tokenizer_->decode(at::tensor(id));
}

std::optional<std::string> AnswerTable::render(const Batch& prediction) const {
  if (prediction.contains("answer"))
    return printable(tokenizer_->decode(prediction["answer"], /*skips_special=*/true));
  if (!prediction.contains("tokens")) return std::nullopt;
  return tokenizer_->decode(prediction["tokens"]);
}

std::vector<AnswerData::Example> AnswerTable::examples(int64_t count) {
  prepare();
  TableRows rows = rows_of(Split::val);
  if (rows.indices.empty()) rows = rows_of(Split::train);
  std::vector<Example> found;
  for (const int64_t row : rows.indices) {
    if (std::ssize(found) >= count) break;
    std::optional<Example> example = texts_of(*rows.table, row);
    if (!example) continue;
    const int64_t first = 0;
    example->prompt = dataset_of({Split::predict, rows.table, {row}})->load({&first, 1}, 0);
    found.push_back(std::move(*example));
  }
  return found;
}

}  // namespace fulmen::detail
