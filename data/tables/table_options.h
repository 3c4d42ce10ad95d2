#pragma once

#include <fulmen/core/schema.h>

// The options that the data modules on tables share.
namespace fulmen {

/// How a file is written. What is unset is worked out from the file, unless that is ambiguous.
struct TableFormatOptions {
  std::optional<std::string> delimiter;
  std::optional<std::string> decimal;
  std::optional<std::string> thousands;
  std::optional<int64_t> skip_rows;
  std::string encoding = "UTF-8";
  /// Unset, quotes enclose cells, unless a pair of them seems to swallow whole rows.
  std::optional<bool> quoting;
  std::vector<std::string> na_values;
  bool keep_default_na = true;
  std::string totals = "refuse";

  void describe(Schema& schema);
};

/// Where the rows that are not trained on come from.
struct TableSplitOptions {
  std::optional<std::filesystem::path> val;
  std::optional<std::filesystem::path> test;
  std::optional<std::filesystem::path> predict;
  /// Unset, it is 0.1 unless there is a `val` file.
  std::optional<double> val_fraction;
  double test_fraction = 0;
  /// Unset, it is the seed of `seed_everything`.
  std::optional<int64_t> split_seed;
  bool skip_unlabelled = false;
  bool allow_overlap = false;

  void describe(Schema& schema);
};

/// What the samples of each class weigh in the training loss.
struct ClassWeights {
  /// In inverse proportion to the class's training rows, as scikit-learn's "balanced".
  bool balanced = false;
  /// A class that is not listed weighs 1.
  std::map<std::string, double> by_class;
};

struct TargetOptions {
  std::string task = "auto";
  /// In the order of their labels. Empty, they are sorted.
  std::vector<std::string> classes;
  std::optional<ClassWeights> class_weights;
  std::optional<bool> standardize_target;

  void describe(Schema& schema);
};

template <>
struct detail::Codec<ClassWeights> {
  static std::string name() { return "balanced, or a map of class to weight"; }
  static ClassWeights read(const Node& node);
  static Node write(const ClassWeights& weights);
};

}  // namespace fulmen
