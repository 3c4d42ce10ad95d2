#include <ATen/ops/constant_pad_nd.h>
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

void TokenRows::Ragged::add(std::span<const int32_t> row) {
  values.insert(values.end(), row.begin(), row.end());
  starts.push_back(std::ssize(values));
}

at::Tensor TokenRows::Ragged::padded(std::span<const int64_t> rows, int64_t least_length,
                                     int64_t padding) const {
  int64_t length = least_length;
  for (const int64_t row : rows) length = std::max(length, starts.at(row + 1) - starts.at(row));
  at::Tensor all = at::full({std::ssize(rows), length}, padding, at::kLong);
  for (int64_t place = 0; const int64_t row : rows) {
    std::copy(values.begin() + starts[row], values.begin() + starts[row + 1],
              all.data_ptr<int64_t>() + place++ * length);
  }
  return all;
}

void TokenRows::add(std::span<const int32_t> ids, int64_t second_start) {
  const bool are_types = second_part_ == SecondPart::second_text;
  std::vector<int32_t> seconds(ids.size(), are_types ? 0 : TextData::kIgnoredTarget);
  for (int64_t place = second_start; place < std::ssize(ids); ++place)
    seconds[place] = are_types ? 1 : ids[place];
  add_labelled(ids, seconds);
}

void TokenRows::add_labelled(std::span<const int32_t> ids, std::span<const int32_t> labels) {
  ids_.add(ids);
  seconds_.add(labels);
}

Batch TokenRows::load(std::span<const int64_t> rows, uint64_t seed) const {
  const int64_t length = options_.padding == "max_length" ? options_.length() : 1;
  const at::Tensor ids = ids_.padded(rows, length, /*padding=*/-1);
  Batch batch{{"input_ids", ids}, {"attention_mask", ids.ge(0).to(at::kLong)}};
  ids.masked_fill_(ids.lt(0), padding_id_);
  if (second_part_ == SecondPart::second_text) {
    batch.set("token_type_ids", seconds_.padded(rows, length, 0));
    for (const auto& [name, tensor] : targets_.load(rows, seed))
      batch.set(name == "y" ? "labels" : name, tensor);
    return batch;
  }
  const at::Tensor labels = seconds_.padded(rows, length, TextData::kIgnoredTarget);
  batch.set("labels", labels);
  if (second_part_ == SecondPart::answer) {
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
