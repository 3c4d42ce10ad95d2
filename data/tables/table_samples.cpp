#include <ATen/Parallel.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/random.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/tables/spellings.h>
#include <fulmen/data/tables/table_samples.h>

#include <bit>
#include <unordered_set>

namespace fulmen::detail {
namespace {

// With so many rows for each possible one, equal rows are to be expected.
constexpr size_t kRowsToRepeatByChance = 10;

// As coarse as the rounding of a large table's cells, which depends on where a row stands.
uint64_t code_of_number(double number) {
  constexpr double kWhole = 1 << 23;
  const double rounded = std::abs(number) < kWhole ? static_cast<float>(number) : std::rint(number);
  return std::bit_cast<uint64_t>(rounded + 0.0);
}

struct InputColumn {
  InputColumn(const Table& table, const std::string& name) : index(table.find(name).value()) {
    const Column& column = table.columns[index];
    is_text = column.kind == ColumnKind::text;
    // Files name their column of text as they like.
    seed = is_text ? 0 : fingerprint(folded(name));
    for (const std::string& value : column.values)
      codes.push_back(is_text ? fingerprint(trimmed(value)) : fingerprint(folded(value)));
  }

  /// 0 for a missing cell, so that a column without values counts for nothing.
  uint64_t hash_of(double cell) const {
    if (std::isnan(cell)) return 0;
    return mix(seed, codes.empty() ? code_of_number(cell) : codes.at(static_cast<size_t>(cell)));
  }

  size_t index;
  bool is_text;
  uint64_t seed;
  std::vector<uint64_t> codes;
};

// As in a table of class, sex and survival. Holding out all rows of one kind would hide that kind
// from the model.
bool repeat_by_chance(const Table& table, const std::vector<InputColumn>& columns) {
  size_t room = table.size() / kRowsToRepeatByChance;
  for (const InputColumn& column : columns) {
    std::unordered_set<uint64_t> values;
    for (int64_t row = 0; row < table.size() && values.size() <= room; ++row)
      values.insert(column.hash_of(table.row(row)[column.index]));
    room /= std::max<size_t>(values.size(), 1);
  }
  return room > 0;
}

}  // namespace

Samples samples_of_table(const Table& table, const std::vector<std::string>& inputs,
                         const std::vector<double>& targets, bool are_classes) {
  std::vector<InputColumn> columns;
  columns.reserve(inputs.size());
  for (const std::string& name : inputs) columns.emplace_back(table, name);
  const bool is_text = std::ranges::any_of(columns, &InputColumn::is_text);
  Samples samples{table.path, std::vector<uint64_t>(table.size()),
                  std::vector<int32_t>(table.size()), !is_text && repeat_by_chance(table, columns)};
  at::parallel_for(0, table.size(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const CellStore::Row cells = table.row(row);
      const double target = targets.empty() ? 0 : targets[row];
      uint64_t sum = 0;
      for (const InputColumn& column : columns) sum += column.hash_of(cells[column.index]);
      samples.fingerprints[row] = mix(sum, is_text ? 0 : code_of_number(target));
      if (are_classes || std::isnan(target))
        samples.strata[row] = std::isnan(target) ? -1 : static_cast<int32_t>(target);
    }
  });
  return samples;
}

}  // namespace fulmen::detail
