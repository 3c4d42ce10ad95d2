#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/data/names_state.h>
#include <fulmen/tables/features.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

constexpr size_t kMostUnaskedCategories = 1000;

// Of one column, over the training rows.
struct ColumnSums {
  void add(double value) {
    if (std::isnan(value)) return;
    if (count++ == 0) first = value;
    sum += value - first;
    squares += (value - first) * (value - first);
    if (counts_up) counts_up = !(value <= last) && value == std::floor(value);
    last = value;
    if (!has_value.empty()) has_value[static_cast<size_t>(value)] = true;
  }

  int64_t count = 0;
  /// The sums are of the distance from the first value, which keeps a constant column exact.
  double first = NAN;
  double last = NAN;
  double sum = 0;
  double squares = 0;
  /// Each value is a whole number above the one before.
  bool counts_up = true;
  std::vector<bool> has_value;
};

// Of the columns from `begin` to before `end`.
std::vector<ColumnSums> sums_of(const Table& table, std::span<const int64_t> rows, size_t begin,
                                size_t end) {
  std::vector<ColumnSums> all(end - begin);
  for (size_t column = begin; column < end; ++column) {
    const Column& own = table.columns[column];
    if (own.kind == ColumnKind::category && !own.has_too_many)
      all[column - begin].has_value.resize(own.values.size());
  }
  for (const int64_t row : rows) {
    const CellStore::Row cells = table.row(row);
    for (size_t column = begin; column < end; ++column) all[column - begin].add(cells[column]);
  }
  return all;
}

Features::Feature number_feature(const Column& column, const ColumnSums& sums, int64_t rows,
                                 bool is_insisted_on) {
  const double offset = sums.sum / static_cast<double>(sums.count);
  // Over all rows, as when the missing values are filled in first.
  const double variance = (sums.squares - offset * sums.sum) / static_cast<double>(rows);
  if (!std::isfinite(variance)) {
    throw InputError(
        fmt::format("the column {} holds numbers too large to square. Scale or drop it.",
                    quoted_cell(column.name)));
  }
  const std::string name = lowercase(column.name);
  const bool is_named_so = name == "id" || name.ends_with("_id") || name.ends_with(" id") ||
                           column.name.ends_with("Id") || column.name.ends_with("ID");
  if (((sums.counts_up && sums.count >= 20) || is_named_so) && !is_insisted_on) {
    warn(
        fmt::format("the column {} looks like IDs, and is used as a number. If it is no feature, "
                    "list it in data.drop.",
                    quoted_cell(column.name)));
  }
  return {column.name, {}, sums.first + offset, variance > 0 ? std::sqrt(variance) : 1};
}

// None if the column is left out.
std::vector<std::string> categories_of(const Column& column, const ColumnSums& sums, int64_t rows,
                                       bool is_insisted_on) {
  std::vector<std::string> categories;
  for (size_t code = 0; code < sums.has_value.size(); ++code) {
    if (sums.has_value[code]) categories.push_back(column.values[code]);
  }
  const int64_t distinct = std::ssize(categories);
  const std::string count = column.has_too_many ? "over 100000" : std::to_string(distinct);
  const bool are_ids = column.has_too_many || (distinct == sums.count && distinct >= 5) ||
                       (distinct > 20 && 2 * distinct > sums.count);
  if (are_ids && !is_insisted_on) {
    warn(
        fmt::format("the column {} is left out, since it looks like IDs, dates or free text: it "
                    "has {} different values in {} rows. List it in data.drop, or to use it in "
                    "data.categorical.",
                    quoted_cell(column.name), count, sums.count));
    return {};
  }
  if (column.has_too_many || (categories.size() > kMostUnaskedCategories && !is_insisted_on)) {
    throw InputError(
        fmt::format("the column {} has {} different values, and each would be a number of every "
                    "sample. List it "
                    "in data.drop, or in data.categorical to allow up to 100000.",
                    quoted_cell(column.name), count));
  }
  const auto starts_with_digit = [](const std::string& value) {
    return value.find_first_of("0123456789") == 0;
  };
  if (distinct > 10 && !is_insisted_on && std::ranges::all_of(categories, starts_with_digit)) {
    warn(
        fmt::format("the column {} is one-hot encoded, though it holds values such as {}. Save it "
                    "as plain numbers, or list it in data.categorical.",
                    quoted_cell(column.name), quoted_cell(categories.front())));
  }
  sort_values(categories);
  warn_of_similar_values(column.name, categories);
  if (sums.count < rows) categories.emplace_back();
  return categories;
}

}  // namespace

void Features::fit(const Table& table, std::span<const int64_t> rows, const Choice& choice) {
  features_.clear();
  std::vector<ColumnSums> all(table.columns.size());
  at::parallel_for(0, std::ssize(all), 1, [&](int64_t begin, int64_t end) {
    std::ranges::move(sums_of(table, rows, begin, end), all.begin() + begin);
  });
  for (size_t index = 0; index < all.size(); ++index) {
    const Column& column = table.columns[index];
    if (std::ranges::count(choice.left_out, column.name) > 0) continue;
    const bool is_insisted_on = std::ranges::count(choice.insisted_on, column.name) > 0;
    const bool is_unnamed = !is_insisted_on && (column.name.starts_with("Unnamed: ") ||
                                                column.name.starts_with("__index_level_"));
    if (is_unnamed || all[index].count == 0) {
      // Spreadsheets add columns without a name or a value.
      if (is_unnamed && all[index].count == 0) continue;
      warn(
          fmt::format("the column {} is left out, since it has no {}.", quoted_cell(column.name),
                      is_unnamed ? "name, like an index of pandas" : "value in the training rows"));
    } else if (column.kind == ColumnKind::number) {
      features_.push_back(number_feature(column, all[index], std::ssize(rows), is_insisted_on));
    } else if (auto categories =
                   categories_of(column, all[index], std::ssize(rows), is_insisted_on);
               !categories.empty()) {
      features_.push_back({column.name, std::move(categories)});
    }
  }
  if (features_.empty()) {
    throw InputError(fmt::format("{}: has no column to learn from, beside the target. Add one.",
                                 table.path.string()));
  }
}

int64_t Features::width() const {
  int64_t width = 0;
  for (const Feature& feature : features_)
    width += std::max<int64_t>(std::ssize(feature.categories), 1);
  return width;
}

std::string Features::summary() const {
  std::vector<std::string> parts;
  for (const Feature& feature : features_) {
    if (!feature.categories.empty())
      parts.push_back(fmt::format("{} ({})", feature.name, feature.categories.size()));
  }
  return fmt::format("{} inputs: {} number(s){}{:.500}", width(), features_.size() - parts.size(),
                     parts.empty() ? "" : ", and one-hot ",
                     fmt::format("{}", fmt::join(parts, ", ")));
}

State Features::state_dict() const {
  State state;
  std::vector<std::string> names;
  std::vector<double> scales;
  for (const Feature& feature : features_) {
    if (!feature.categories.empty())
      state.set_text(fmt::format("categories.{}", names.size()), text_of_names(feature.categories));
    names.push_back(feature.name);
    scales.insert(scales.end(), {feature.mean, feature.deviation});
  }
  state.set_text("columns", text_of_names(names));
  const at::Tensor both = at::tensor(scales, at::kDouble).view({-1, 2});
  state.set_tensor("mean", both.select(1, 0).contiguous());
  state.set_tensor("std", both.select(1, 1).contiguous());
  return state;
}

void Features::load_state_dict(const State& state) {
  features_.clear();
  for (std::string& name : names_of_text(state.text("columns"))) {
    const int64_t place = std::ssize(features_);
    const std::string key = fmt::format("categories.{}", place);
    features_.push_back(
        {std::move(name),
         state.contains(key) ? names_of_text(state.text(key)) : std::vector<std::string>(),
         state.tensor("mean")[place].item<double>(), state.tensor("std")[place].item<double>()});
  }
}

int64_t FeatureEncoder::Category::place_of(double cell) const {
  return std::isnan(cell) ? places.back() : places[static_cast<size_t>(cell)];
}

FeatureEncoder::FeatureEncoder(const Features& features, const Table& table,
                               std::span<const int64_t> rows, bool standardizes) {
  for (const auto& [name, categories, mean, deviation] : features.all()) {
    const size_t column = table.find(name).value();
    if (categories.empty()) {
      numbers_.push_back(
          {column, width_++, mean, standardizes ? mean : 0, standardizes ? deviation : 1});
      continue;
    }
    if (table.columns[column].has_too_many) {
      throw InputError(fmt::format("{}: the column {} has over 100000 different values. Check it.",
                                   table.path.string(), quoted_cell(name)));
    }
    const ValueIndex index_of(categories);
    Category& category = categories_.emplace_back(column);
    const auto add = [&](const std::string& value) {
      const int32_t index = index_of(value);
      category.places.push_back(index < 0 ? -1 : width_ + index);
    };
    std::ranges::for_each(table.columns[column].values, add);
    const bool may_have_unseen = std::ranges::count(category.places, -1) > 0;
    add("");
    width_ += std::ssize(categories);
    const auto is_unseen = [&](int64_t row) {
      const double cell = table.row(row)[column];
      return !std::isnan(cell) && category.place_of(cell) < 0;
    };
    const auto first = may_have_unseen ? std::ranges::find_if(rows, is_unseen) : rows.end();
    if (first == rows.end()) continue;
    warn(
        fmt::format("{}: the column {} holds {}, which no training row has. In {} such row(s), all "
                    "of its inputs are 0.",
                    table.place(*first), quoted_cell(name), quoted_cell(table.text(*first, column)),
                    std::count_if(first, rows.end(), is_unseen)));
  }
}

void FeatureEncoder::encode(CellStore::Row cells, float* x) const {
  for (const auto& [column, place, fill, shift, scale] : numbers_)
    x[place] =
        static_cast<float>(((std::isnan(cells[column]) ? fill : cells[column]) - shift) / scale);
  for (const Category& category : categories_) {
    if (const int64_t place = category.place_of(cells[category.column]); place >= 0) x[place] = 1;
  }
}

}  // namespace fulmen::detail
