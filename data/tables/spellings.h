#pragma once

#include <fulmen/data/tables/table.h>

// The ways in which people and programs spell one name or value.
namespace fulmen::detail {

/// In lower case by Unicode's rules, with one plain space between words, none around them, and no
/// period after them.
std::string folded(std::string_view text);

/// Finds a value's place in a list: as it is spelled, or else as "TRUE" finds "True" and "1.0"
/// finds "1".
class ValueIndex {
 public:
  explicit ValueIndex(const std::vector<std::string>& values);
  /// -1 if it is not there.
  int32_t operator()(const std::string& value) const;
  bool has_exactly(const std::string& value) const { return by_text_.contains(value); }

 private:
  std::unordered_map<std::string, int32_t> by_text_;
  std::unordered_map<std::string, int32_t> by_key_;
};

/// The values of a column of categories, sorted, each in its commonest spelling.
struct DistinctValues {
  /// `counts` has the rows of each of the column's values. Those without any are left out.
  DistinctValues(const Column& column, const std::vector<int64_t>& counts);

  std::vector<std::string> values;
  /// Spellings such as "Aa" and "aa", whose case may mean something. If there are any, no values
  /// have been merged.
  std::vector<std::string> doubtful;
};

}  // namespace fulmen::detail
