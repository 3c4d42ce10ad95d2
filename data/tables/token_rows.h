#pragma once

#include <fulmen/data/tables/table_module.h>
#include <fulmen/data/tables/token_options.h>
#include <fulmen/data/text/tokenizer.h>

namespace fulmen::detail {

/// Samples of different lengths, padded at their ends to "input_ids" and "attention_mask".
class TokenRows : public Dataset {
 public:
  /// What becomes of the second part of each sample.
  enum class SecondPart : uint8_t {
    /// It is 1 in "token_type_ids". The table's target is "labels".
    second_text,
    /// It is all that "labels" holds. "x" and "y" are the same for fulmen's own models, which
    /// take the labels shifted.
    answer,
    /// It is "labels", with a length of its own, for an encoder-decoder model.
    decoded_answer,
  };

  TokenRows(SecondPart second_part, const TableRows& rows, TokenOptions options,
            const Tokenizer& tokenizer);

  void add(std::span<const int32_t> ids, int64_t second_start);
  /// For answers, wherever they stand.
  void add_labelled(std::span<const int32_t> ids, std::span<const int32_t> labels);
  /// Notes how many tokens a row of the table has before it is cut.
  void count_tokens(int64_t row, int64_t tokens);
  /// Throws InputError if some had too many, unless the user has asked for them to be cut.
  void report_long_rows(const Table& table) const;

  int64_t size() const override { return std::ssize(ids_.starts) - 1; }
  Batch load(std::span<const int64_t> rows, uint64_t seed) const override;
  std::string source() const override { return source_; }

 private:
  struct Ragged {
    void add(std::span<const int32_t> row);
    at::Tensor padded(std::span<const int64_t> rows, int64_t least_length, int64_t padding) const;

    std::vector<int32_t> values;
    /// Where each row starts, and then the end.
    std::vector<int64_t> starts = {0};
  };

  SecondPart second_part_;
  TokenOptions options_;
  int32_t padding_id_;
  std::string source_;
  TensorDataset targets_;
  Ragged ids_;
  /// The token types, or the labels.
  Ragged seconds_;
  std::vector<int64_t> long_rows_;
  int64_t most_tokens_ = 0;
};

}  // namespace fulmen::detail
