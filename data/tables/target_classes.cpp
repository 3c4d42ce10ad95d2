#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/column_patterns.h>
#include <fulmen/data/tables/spellings.h>
#include <fulmen/data/tables/target_classes.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace fulmen::detail {
namespace {

// More different whole numbers than this are counts or amounts.
constexpr size_t kMostNumberedClasses = 1000;
// More classes than this are too many to list in an option.
constexpr size_t kMostListedClasses = 20;

[[noreturn]] void refuse_target(const Table& table, size_t column, std::string_view problem) {
  throw OptionError("data.target", fmt::format("names the column {} of {}, which {}",
                                               quoted_cell(table.columns[column].name),
                                               table.path.string(), problem));
}

// The rows of each whole number. Empty if there are other numbers, or too many.
std::map<double, int64_t> whole_numbers_in(const Table& table, size_t column) {
  std::map<double, int64_t> counts;
  for (int64_t row = 0; row < table.size(); ++row) {
    // Adding 0 makes a plain zero of -0.
    const double number = table.row(row)[column] + 0.0;
    if (std::isnan(number)) continue;
    ++counts[number];
    if (number != std::floor(number) || counts.size() > kMostNumberedClasses) return {};
  }
  return counts;
}

std::vector<std::string> numbered_classes(const Table& table, size_t column,
                                          const TargetOptions& options) {
  if (options.task == "regression") return {};
  const std::map<double, int64_t> counts = whole_numbers_in(table, column);
  if (counts.empty()) return {};
  std::vector<std::string> classes;
  int64_t rows = 0;
  int64_t fewest = table.size();
  int64_t most = 0;
  for (const auto& [number, count] : counts) {
    classes.push_back(fmt::format("{}", number));
    rows += count;
    fewest = std::min(fewest, count);
    most = std::max(most, count);
  }
  const int64_t size = std::ssize(classes);
  const double first = counts.begin()->first;
  const double range = counts.rbegin()->first - first + 1;
  // Counts start at 0 too, but the high ones are rare.
  const bool are_labels = first == 0 && range == static_cast<double>(size) && size <= 100 &&
                          (size <= 3 || (10 * fewest >= most && (size <= 20 || rows >= 2 * size)));
  if (size <= 2 || are_labels) return classes;
  // Classes are few, or numbered without gaps, or each have their share of the rows.
  const bool has_no_gaps = range <= 1.1 * static_cast<double>(size);
  const bool may_be_classes =
      (size <= 10 && rows >= 2 * size) ||
      (has_no_gaps && (size <= 20 || first == 0 || first == 1) && rows >= 3 * size) ||
      (size <= 100 && fewest >= 5 && 4 * fewest >= most);
  if (!may_be_classes || options.standardize_target.value_or(false)) return {};
  if (options.class_weights) return classes;
  refuse_target(table, column,
                fmt::format("holds {} different whole numbers, from {} to {}. Set data.task to "
                            "classification if they are classes, or to regression if they are "
                            "amounts.",
                            size, classes.front(), classes.back()));
}

// One more class changes what F1 and AUROC mean.
void refuse_slips(const Table& table, size_t column, const std::vector<std::string>& classes,
                  const std::vector<int64_t>& counts) {
  if (classes.size() < 3 || classes.size() > kMostListedClasses) return;
  const Column& own = table.columns[column];
  const ValueIndex label_of(classes);
  std::vector<int64_t> rows(classes.size());
  for (size_t code = 0; code < counts.size(); ++code) {
    if (const int32_t label = label_of(own.values[code]); label >= 0) rows[label] += counts[code];
  }
  std::vector<std::string> common;
  for (size_t label = 0; label < classes.size(); ++label) {
    if (rows[label] >= 10) common.push_back(classes[label]);
  }
  for (size_t label = 0; label < classes.size(); ++label) {
    const std::string& name = classes[label];
    const bool is_alone = rows[label] == 1 && common.size() + 1 == classes.size();
    const bool is_rare = rows[label] == 1 || (rows[label] < 10 && 100 * rows[label] < table.size());
    const auto is_inside = [&](const std::string& other) {
      return rows[label] == 1 && other.size() > 3 && name.find(other) != std::string::npos;
    };
    const bool is_misspelt =
        is_rare && name.size() > 2 &&
        (!did_you_mean(name, common).empty() || std::ranges::any_of(common, is_inside));
    const bool is_suspect = (is_alone && classes.size() == 3) || is_misspelt || name == "?" ||
                            (rows[label] == 1 && name == own.name);
    if (!is_suspect) continue;
    int64_t row = 0;
    while (table.text(row, column) != name) ++row;
    throw InputError(printable(fmt::format(
        "{}: the class {} is in {} row(s), and may be a slip or stand for a missing value. Correct "
        "it, or add it to data.na_values. If it is a class, set data.classes to {}.",
        table.place(row), quoted_cell(name), rows[label], classes)));
  }
}

std::vector<std::string> named_classes(const Table& table, size_t column,
                                       const TargetOptions& options) {
  const Column& own = table.columns[column];
  std::vector<int64_t> counts(own.values.size());
  for (int64_t row = 0; row < table.size() && !own.has_too_many; ++row) {
    const double code = table.row(row)[column];
    if (!std::isnan(code)) ++counts[static_cast<size_t>(code)];
  }
  // Beside numbers or truth values, "None" is Python's word for a missing value.
  const auto is_python = [](const std::string& value) {
    return value == "None" || value == "True" || value == "False" || parse_number(value);
  };
  const size_t none = std::ranges::find(own.values, "None") - own.values.begin();
  if (!own.is_typed && none < counts.size() && counts.size() > 2 &&
      std::ranges::all_of(own.values, is_python))
    counts[none] = 0;

  const DistinctValues distinct(own, counts);
  const std::vector<std::string>& classes = distinct.values;
  if (!distinct.doubtful.empty()) {
    refuse_target(
        table, column,
        fmt::format("holds both {} and {}. List the classes in data.classes: both if "
                    "they differ, and one if they do not.",
                    quoted_cell(distinct.doubtful[0]), quoted_cell(distinct.doubtful[1])));
  }
  const auto is_code = [](const std::string& name) {
    return name.size() == 2 &&
           std::ranges::all_of(name, [](char c) { return c >= 'A' && c <= 'Z'; });
  };
  if (own.has_na && !classes.empty() && std::ranges::all_of(classes, is_code)) {
    refuse_target(table, column,
                  "holds NA among codes of two letters. Set data.keep_default_na to false if that "
                  "is a class, or data.na_values to [NA] if it is a missing value.");
  }
  const bool is_mostly_new = classes.size() > 20 && 2 * std::ssize(classes) > table.size();
  const auto is_digits = [](const std::string& name) {
    return name.find_first_not_of("0123456789") == std::string::npos;
  };
  if (options.task == "auto" && classes.size() > 10 && are_amounts(classes) &&
      (is_mostly_new || classes.size() > 100 || !std::ranges::all_of(classes, is_digits))) {
    refuse_target(table, column,
                  fmt::format("holds numbers as text, such as {}. Set data.task to regression, "
                              "which needs them without a unit, or to classification.",
                              quoted_cell(classes.front())));
  }
  if (own.has_too_many || (is_mostly_new && options.task == "auto")) {
    refuse_target(table, column,
                  "has another value in most rows. Name a column of classes or of numbers, or set "
                  "data.task to classification.");
  }
  refuse_slips(table, column, classes, counts);
  return classes;
}

}  // namespace

std::vector<std::string> classes_of_target(const Table& table, size_t column,
                                           const TargetOptions& options) {
  std::vector<std::string> classes = table.columns[column].kind == ColumnKind::number
                                         ? numbered_classes(table, column, options)
                                         : named_classes(table, column, options);
  if (classes.size() == 1) {
    refuse_target(
        table, column,
        fmt::format("holds only {}. There is nothing to learn.", quoted_cell(classes.front())));
  }
  return classes;
}

}  // namespace fulmen::detail
