#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/data/tables/token_rows.h>
#include <fulmen/data/text/text_data.h>

#include <algorithm>

namespace fulmen::detail {

TokenRows::TokenRows(SecondPart second_part, const TableRows& rows, TokenOptions options,
                     const Tokenizer& tokenizer)
    : second_part_(second_part),
      options_(std::move(options)),
      padding_id_(tokenizer.roles().padding.value_or(tokenizer.roles().end_of_text.value_or(0))),
      source_(rows.table->path),
      targets_(rows.targets) {}

void TokenRows::add(std::span<const int32_t> ids, int64_t second_start) {
  samples_.push_back({std::ssize(ids_), std::ssize(ids), second_start});
  ids_.insert(ids_.end(), ids.begin(), ids.end());
}

Batch TokenRows::load(std::span<const int64_t> rows, uint64_t seed) const {
  int64_t length = options_.padding == "max_length" ? options_.length() : 1;
  for (const int64_t row : rows) length = std::max(length, samples_.at(row).length);
  const at::Tensor ids = at::full({std::ssize(rows), length}, padding_id_, at::kLong);
  const at::Tensor ends = at::empty({std::ssize(rows), 1}, at::kLong);
  const at::Tensor second_starts = at::empty(ends.sizes(), at::kLong);
  for (int64_t place = 0; const int64_t row : rows) {
    const Sample& sample = samples_[row];
    std::copy_n(ids_.begin() + sample.offset, sample.length,
                ids.data_ptr<int64_t>() + place * length);
    ends.data_ptr<int64_t>()[place] = sample.length;
    second_starts.data_ptr<int64_t>()[place++] = sample.second_start;
  }
  const at::Tensor positions = at::arange(length, at::kLong);
  const at::Tensor is_token = positions.lt(ends);
  const at::Tensor is_second = positions.ge(second_starts).logical_and(is_token);
  Batch batch{{"input_ids", ids}, {"attention_mask", is_token.to(at::kLong)}};
  if (second_part_ == SecondPart::second_text) {
    batch.set("token_type_ids", is_second.to(at::kLong));
    for (const auto& [name, tensor] : targets_.load(rows, seed))
      batch.set(name == "y" ? "labels" : name, tensor);
  } else {
    const at::Tensor labels = ids.masked_fill(is_second.logical_not(), TextData::kIgnoredTarget);
    batch.set("labels", labels);
    batch.set("x", ids);
    batch.set("y", at::constant_pad_nd(labels, {-1, 1}, TextData::kIgnoredTarget));
  }
  return batch;
}

void TokenRows::count_tokens(int64_t row, int64_t tokens) {
  if (tokens > options_.length()) long_rows_.push_back(row);
  most_tokens_ = std::max(most_tokens_, tokens);
}

void TokenRows::report_long_rows(const Table& table) const {
  if (long_rows_.empty()) return;
  const std::string finding = fmt::format(
      "{}: {} row(s), from this one on, have more than {} tokens, and up to {}",
      table.place(long_rows_.front()), long_rows_.size(), options_.length(), most_tokens_);
  if (!options_.max_length) {
    throw InputError(finding +
                     ". Set data.max_length to the most that the model takes; a longer row then "
                     "loses its end.");
  }
  note(fmt::format("note: {}. They are cut to max_length.", finding));
}

}  // namespace fulmen::detail
