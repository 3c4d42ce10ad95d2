#pragma once

#include <fulmen/data/tables/table.h>

// Signs that a column or a row holds something else than it seems to.
namespace fulmen::detail {

/// Such as $1,200, 15% or 1 234,5. Dates, versions and phone numbers are not.
bool is_decorated_number(std::string_view text);

/// Whether nearly all of the texts are numbers, perhaps with a unit, as "39.1 mm" is.
bool are_amounts(const std::vector<std::string>& values);

/// As "user_id" and "PassengerId" are.
bool is_named_like_ids(const std::string& name);

enum class Numbering : uint8_t {
  none,
  /// Its name and its values agree that it names the rows.
  ids,
  /// It is named like IDs, but its values repeat.
  codes,
  /// It counts the rows, as a dose or a rank may too. A column that is named as a time does not.
  counts_rows,
};

/// Whether a column of numbers identifies or counts the rows.
Numbering numbering_of(const Table& table, size_t column);

/// Whether equal or similar targets stand together, once the rows are sorted by that column.
bool is_grouped_by(const Table& table, size_t target, size_t column);

/// The first of the last few rows that is labelled as a total, or holds the sums of those above.
std::optional<int64_t> first_row_of_totals(const Table& table);

}  // namespace fulmen::detail
