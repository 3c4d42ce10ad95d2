#pragma once

#include <fulmen/data/tables/features.h>

namespace fulmen::detail {

/// Gives the "x" of `FeatureEncoder` for a row that is spelled as in training, in a fraction of the
/// time that building a Table takes.
class RowEncoder {
 public:
  RowEncoder(const Features& features, const TableFormatOptions& format, bool standardizes);

  /// `x` must be zeros. False for any other row, which the Table then reads or refuses.
  bool encode(const Row& row, float* x) const;

 private:
  struct Input {
    Features::Feature feature;
    std::unordered_map<std::string, size_t> places;
  };

  /// NaN for a missing value.
  std::optional<double> number_in(const Cell& cell) const;

  std::vector<Input> inputs_;
  std::vector<double> missing_numbers_;
  bool has_plain_numerals_;
  bool standardizes_;
};

}  // namespace fulmen::detail
