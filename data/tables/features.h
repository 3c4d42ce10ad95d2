#pragma once

#include <fulmen/core/state.h>
#include <fulmen/data/tables/table.h>

#include <set>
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

    /// What a number, or NaN for a missing one, becomes in "x".
    float input_for(double cell, bool standardizes) const {
      const double filled = std::isnan(cell) ? mean : cell;
      return static_cast<float>(standardizes ? (filled - mean) / deviation : filled);
    }
  };
  struct Choice {
    /// A column that the user has named is never left out for looking like IDs.
    std::set<std::string> insisted_on;
    /// The target and the like.
    std::set<std::string> left_out;
    /// Columns of text that must be used, though the user has not said how.
    std::set<std::string> asked_for;
  };

  /// Throws InputError, which names them, if it is not clear what some columns hold.
  void fit(const Table& table, std::span<const int64_t> rows, const Choice& choice);
  /// Keeps the choice of columns, and learns their scales and categories from these rows alone.
  void refit(const Table& table, std::span<const int64_t> rows);

  const std::vector<Feature>& all() const { return features_; }
  std::vector<std::string> names() const;
  int64_t width() const;
  /// The rank of each number of "x", were the columns in the order of their names.
  std::vector<int64_t> ranks() const;
  /// The columns for which one sample's "x" has no category that training had.
  std::vector<std::string> unseen_in(const float* x) const;
  /// One line for the user, which names the columns that were left out.
  std::string summary() const;
  /// True for a checkpoint of the first release, which took "None" for missing in every file.
  bool is_from_first_release() const { return is_from_first_release_; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  std::vector<Feature> features_;
  std::vector<std::string> unused_;
  bool is_from_first_release_ = false;
};

/// Turns the rows of one table into "x", as `Features` says.
class FeatureEncoder {
 public:
  /// Tells the user if `rows` have categories that training had not. Unless `allows_unseen`, it
  /// throws InputError if a column has only such.
  FeatureEncoder(const Features& features, const Table& table, std::span<const int64_t> rows,
                 bool standardizes, bool allows_unseen);

  int64_t width() const { return width_; }
  /// `x` must be zeros.
  void encode(CellStore::Row cells, float* x) const;

 private:
  struct Number {
    size_t column;
    int64_t place;
    Features::Feature feature;
  };
  struct Category {
    int64_t place_of(double cell) const;

    size_t column;
    /// The place in "x" of each of the table's codes, and last of a missing value; or -1.
    std::vector<int64_t> places;
  };

  static void report_unseen(const Category& category, const Table& table,
                            std::span<const int64_t> rows, bool is_allowed);

  std::vector<Number> numbers_;
  std::vector<Category> categories_;
  int64_t width_ = 0;
  bool standardizes_;
};

}  // namespace fulmen::detail
