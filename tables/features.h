#pragma once

#include <fulmen/core/state.h>
#include <fulmen/tables/table.h>

#include <span>

namespace fulmen::detail {

/// How the columns of a table become the numbers of "x", as learned from the training rows.
class Features : public Stateful {
 public:
  struct Feature {
    std::string name;
    /// Empty for a number. Each has a place in "x". "" stands for a missing value.
    std::vector<std::string> categories;
    /// A missing number is filled in with the mean.
    double mean = 0;
    double deviation = 1;
  };
  struct Choice {
    /// A column that the user has named is never left out for looking like IDs.
    std::vector<std::string> insisted_on;
    /// The target and the like.
    std::vector<std::string> left_out;
  };

  void fit(const Table& table, std::span<const int64_t> rows, const Choice& choice);

  const std::vector<Feature>& all() const { return features_; }
  int64_t width() const;
  /// One line for the user.
  std::string summary() const;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  std::vector<Feature> features_;
};

/// Applies that to the rows of one table.
class FeatureEncoder {
 public:
  /// Warns if `rows` have categories that training had not.
  FeatureEncoder(const Features& features, const Table& table, std::span<const int64_t> rows,
                 bool standardizes);

  int64_t width() const { return width_; }
  /// `x` must be zeros.
  void encode(CellStore::Row cells, float* x) const;

 private:
  struct Number {
    size_t column;
    int64_t place;
    double fill;
    double shift;
    double scale;
  };
  struct Category {
    int64_t place_of(double cell) const;

    size_t column;
    /// The place in "x" of each of the table's codes, and last of a missing value; or -1.
    std::vector<int64_t> places;
  };

  std::vector<Number> numbers_;
  std::vector<Category> categories_;
  int64_t width_ = 0;
};

}  // namespace fulmen::detail
