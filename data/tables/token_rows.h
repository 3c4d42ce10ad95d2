#pragma once

#include <fulmen/data/dataset.h>
#include <fulmen/data/tables/table.h>
#include <fulmen/data/tables/token_options.h>

namespace fulmen::detail {

/// Samples of different lengths, padded at their ends to "input_ids" and "attention_mask".
class TokenRows : public Dataset {
 public:
  /// What becomes of the second part of each sample.
  enum class SecondPart : uint8_t {
    /// It is 1 in "token_type_ids".
    second_text,
    /// It is all that "labels" holds. "x" and "y" are the same for fulmen's own models, which
    /// take the labels shifted.
    answer,
  };
  struct Layout {
    SecondPart second_part;
    int32_t padding_id;
    /// Unset, a batch is as long as its longest sample.
    std::optional<int64_t> length;
    std::string source;
  };

  explicit TokenRows(Layout layout) : layout_(std::move(layout)) {}

  void add(std::span<const int32_t> ids, int64_t second_start);
  /// Tensors with a row for each sample, to go along.
  void set_others(Batch others) { others_.emplace(std::move(others)); }

  int64_t size() const override { return std::ssize(samples_); }
  Batch load(std::span<const int64_t> rows, uint64_t seed) const override;
  std::string source() const override { return layout_.source; }

 private:
  struct Sample {
    int64_t offset;
    int64_t length;
    int64_t second_start;
  };

  Layout layout_;
  std::vector<int32_t> ids_;
  std::vector<Sample> samples_;
  std::optional<TensorDataset> others_;
};

/// The rows that have more tokens than `max_length`.
class LongRows {
 public:
  explicit LongRows(TokenOptions options) : options_(std::move(options)) {}

  void check(int64_t row, int64_t tokens);
  /// Throws InputError if there are any, unless the user has asked for them to be cut.
  void report(const Table& table) const;

 private:
  TokenOptions options_;
  std::vector<int64_t> rows_;
  int64_t longest_ = 0;
};

}  // namespace fulmen::detail
