#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/data/names_state.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/column_patterns.h>
#include <fulmen/data/tables/features.h>
#include <fulmen/data/tables/spellings.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <variant>

namespace fulmen::detail {
namespace {

constexpr int64_t kMostUnaskedCategories = 1000;
constexpr size_t kMostProblems = 20;
constexpr size_t kLeastRowsAllUnseen = 10;

// The statistics of one column over the training rows.
struct ColumnSums {
  void add(double value) {
    if (std::isnan(value)) return;
    if (count++ == 0) first = value;
    sum += value - first;
    squares += (value - first) * (value - first);
    if (!counts.empty()) ++counts[static_cast<size_t>(value)];
  }

  int64_t count = 0;
  /// The sums are of the distance from the first value, which keeps a constant column exact.
  double first = NAN;
  double sum = 0;
  double squares = 0;
  /// The number of rows in each category.
  std::vector<int64_t> counts;
};

// The statistics of the columns from `begin` to `end - 1`.
std::vector<ColumnSums> sums_of(const Table& table, std::span<const int64_t> rows, size_t begin,
                                size_t end) {
  std::vector<ColumnSums> all(end - begin);
  for (size_t column = begin; column < end; ++column) {
    const Column& own = table.columns[column];
    if (own.kind == ColumnKind::category && !own.has_too_many)
      all[column - begin].counts.resize(own.values.size());
  }
  for (const int64_t row : rows) {
    const CellStore::Row cells = table.row(row);
    for (size_t column = begin; column < end; ++column) all[column - begin].add(cells[column]);
  }
  return all;
}

struct LeftOut {
  std::string why;
};
// `problem` continues a sentence that starts with "the column NAME".
struct Unclear {
  std::string problem;
};
using ColumnUse = std::variant<Features::Feature, LeftOut, Unclear>;

ColumnUse use_of_numbers(const Table& table, size_t index, const ColumnSums& sums, int64_t rows,
                         bool is_insisted_on, std::span<const size_t> targets) {
  const auto gives_away = [&](size_t target) { return is_grouped_by(table, target, index); };
  switch (is_insisted_on ? Numbering::none : numbering_of(table, index)) {
    case Numbering::ids:
      return LeftOut{"IDs"};
    case Numbering::codes:
      return Unclear{
          "is named like IDs, but its numbers repeat. List it in data.categorical if they stand "
          "for kinds, in data.numeric if they are amounts, or else in data.drop."};
    case Numbering::counts_rows:
      if (std::ranges::none_of(targets, gives_away)) break;
      return Unclear{
          "counts the rows, which seem sorted by the target, so it may give that away. List it in "
          "data.drop, or in data.numeric if it is a feature."};
    case Numbering::none:
      break;
  }
  const double offset = sums.sum / static_cast<double>(sums.count);
  // Over all rows, as when the missing values are filled in first.
  const double variance = (sums.squares - offset * sums.sum) / static_cast<double>(rows);
  if (!std::isfinite(variance))
    return Unclear{"holds numbers too large to square. Scale it, or list it in data.drop."};
  return Features::Feature{
      table.columns[index].name, {}, sums.first + offset, variance > 0 ? std::sqrt(variance) : 1};
}

// Why a column that the user has not listed as categorical is not encoded one-hot, if it is not.
std::optional<ColumnUse> objection_to_one_hot(const Column& column, int64_t distinct,
                                              int64_t filled, bool is_asked_for) {
  const bool are_ids = column.has_too_many || (distinct == filled && distinct >= 5) ||
                       (distinct > 20 && 2 * distinct > filled);
  if ((are_ids || distinct > 10) && !is_named_like_ids(column.name) && are_amounts(column.values)) {
    const auto is_plain = [](const std::string& value) { return parse_number(value).has_value(); };
    const auto odd = std::ranges::find_if_not(column.values, is_plain);
    const std::string& example = odd != column.values.end() ? *odd : column.values.front();
    return Unclear{fmt::format(
        "holds numbers as text, such as {}. {}, or list it in data.categorical or data.drop.",
        quoted_cell(example),
        is_plain(example) ? "List it in data.numeric to read them as numbers"
                          : "Save them as plain numbers, all in one unit")};
  }
  if (are_ids && !is_asked_for) return LeftOut{"IDs, dates or free text"};
  if (!are_ids && distinct <= kMostUnaskedCategories) return std::nullopt;
  return Unclear{fmt::format(
      "has {} different values, and each would be a number of every sample. Leave it out, as with "
      "data.drop, or list it in data.categorical to allow up to 100000.",
      column.has_too_many ? "over 100000" : std::to_string(distinct))};
}

ColumnUse use_of_categories(const Column& column, const ColumnSums& sums, int64_t rows,
                            bool is_insisted_on, bool is_asked_for) {
  if (!is_insisted_on || column.has_too_many) {
    const int64_t distinct = std::ssize(sums.counts) - std::ranges::count(sums.counts, 0);
    if (auto use =
            objection_to_one_hot(column, distinct, sums.count, is_insisted_on || is_asked_for))
      return *std::move(use);
  }
  std::vector<std::string> categories = DistinctValues(column, sums.counts).values;
  if (categories.size() == 1 && !is_insisted_on && !is_asked_for) {
    if (sums.count == rows) return LeftOut{"the same text in every row"};
    if (sums.count == 1 && rows >= 20) return LeftOut{"a text in only one row"};
  }
  // Where "None" stands for a missing value, it gets the place that one would.
  std::ranges::stable_partition(categories, std::not_fn(is_missing_marker));
  if (sums.count < rows) categories.emplace_back();
  return Features::Feature{column.name, std::move(categories)};
}

// A column without a name is an index of pandas or, if it is mostly empty, someone's remarks.
bool is_index_or_remarks(const std::string& name, int64_t filled, int64_t rows) {
  return name.starts_with("Unnamed: 0") || name.starts_with("__index_level_") ||
         (name.starts_with("Unnamed: ") && 2 * filled < rows);
}

int64_t width_of(const Features::Feature& feature) {
  return std::max<int64_t>(std::ssize(feature.categories), 1);
}

void refuse_empty_column(const Table& table, std::span<const int64_t> rows,
                         const std::string& name) {
  const size_t column = table.find(name).value();
  const auto is_empty = [&](int64_t row) { return std::isnan(table.row(row)[column]); };
  if (std::ssize(rows) < table.size() || rows.size() < kLeastRowsAllUnseen ||
      !std::ranges::all_of(rows, is_empty))
    return;
  throw InputError(fmt::format(
      "{}: the column {} has no value in any row. Fill it in, or set data.allow_unseen to "
      "true to use its mean in training.",
      table.path.string(), quoted_cell(name)));
}

// Some programs save True and False, or yes and no, as 1 and 0; and some write a decimal comma.
int32_t index_in_any_form(const ValueIndex& index_of, std::string value) {
  int32_t index = index_of(value);
  const std::optional<double> number = parse_number(value);
  if (index >= 0 || !number) return index;
  if (number == 0 || number == 1) {
    index = index_of(number == 1 ? "true" : "false");
    return index >= 0 ? index : index_of(number == 1 ? "yes" : "no");
  }
  std::ranges::replace(value, '.', ',');
  return index_of(value);
}

}  // namespace

void Features::fit(const Table& table, std::span<const int64_t> rows, const Choice& choice) {
  *this = {};
  std::vector<size_t> targets;
  for (const std::string& name : choice.left_out) {
    if (const std::optional<size_t> column = table.find(name)) targets.push_back(*column);
  }
  const auto use_of = [&](size_t index, const ColumnSums& sums) -> ColumnUse {
    const Column& column = table.columns[index];
    const bool is_insisted_on = choice.insisted_on.contains(column.name);
    const bool is_asked_for = choice.asked_for.contains(column.name);
    if (sums.count == 0) return LeftOut{"no value in the training rows"};
    if (!is_insisted_on && !is_asked_for &&
        is_index_or_remarks(column.name, sums.count, std::ssize(rows)))
      return LeftOut{"no name"};
    return column.kind == ColumnKind::number
               ? use_of_numbers(table, index, sums, std::ssize(rows), is_insisted_on, targets)
               : use_of_categories(column, sums, std::ssize(rows), is_insisted_on, is_asked_for);
  };
  std::vector<ColumnSums> all(table.columns.size());
  at::parallel_for(0, std::ssize(all), 1, [&](int64_t begin, int64_t end) {
    std::ranges::move(sums_of(table, rows, begin, end), all.begin() + begin);
  });
  std::vector<std::string> problems;
  for (size_t index = 0; index < all.size(); ++index) {
    const std::string& name = table.columns[index].name;
    // Spreadsheets add columns without a name or a value.
    if (choice.left_out.contains(name) || (name.starts_with("Unnamed: ") && all[index].count == 0))
      continue;
    ColumnUse use = use_of(index, all[index]);
    if (auto* const feature = std::get_if<Feature>(&use)) {
      features_.push_back(std::move(*feature));
    } else if (const auto* const unused = std::get_if<LeftOut>(&use)) {
      unused_.push_back(fmt::format("{} ({})", quoted_cell(name), unused->why));
    } else if (problems.size() < kMostProblems) {
      problems.push_back(
          fmt::format("the column {} {}", quoted_cell(name), std::get<Unclear>(use).problem));
    }
  }
  if (!problems.empty())
    throw InputError(fmt::format("{}: {}", table.path.string(), fmt::join(problems, "\n  Also, ")));
  if (features_.empty()) {
    throw InputError(fmt::format(
        "{}: has no column to learn from, beside the target{}. Add one{}.", table.path.string(),
        unused_.empty() ? "" : fmt::format(" and {}", fmt::join(unused_, ", ")),
        unused_.empty() ? "" : ", or list such a column in data.categorical or data.numeric"));
  }
}

void Features::refit(const Table& table, std::span<const int64_t> rows) {
  Choice same;
  for (const Feature& feature : features_) same.insisted_on.insert(feature.name);
  for (const Column& column : table.columns) {
    if (!same.insisted_on.contains(column.name)) same.left_out.insert(column.name);
  }
  const std::vector<std::string> unused = unused_;
  fit(table, rows, same);
  unused_.insert(unused_.begin(), unused.begin(), unused.end());
}

std::vector<std::string> Features::names() const {
  std::vector<std::string> all(features_.size());
  std::ranges::transform(features_, all.begin(), &Feature::name);
  return all;
}

int64_t Features::width() const {
  int64_t width = 0;
  for (const Feature& feature : features_) width += width_of(feature);
  return width;
}

std::vector<int64_t> Features::ranks() const {
  std::map<std::pair<std::string, std::string>, std::pair<int64_t, int64_t>> spans;
  int64_t place = 0;
  for (const Feature& feature : features_) {
    spans[{folded(feature.name), feature.name}] = {place, width_of(feature)};
    place += width_of(feature);
  }
  std::vector<int64_t> ranks(place);
  for (int64_t rank = 0; const auto& [name, span] : spans) {
    const auto [start, width] = span;
    std::iota(ranks.begin() + start, ranks.begin() + start + width, rank);
    rank += width;
  }
  return ranks;
}

std::vector<std::string> Features::unseen_in(const float* x) const {
  std::vector<std::string> columns;
  for (const Feature& feature : features_) {
    const std::span own(x, width_of(feature));
    if (!feature.categories.empty() && std::ranges::count(own, 1.0F) == 0)
      columns.push_back(feature.name);
    x += own.size();
  }
  return columns;
}

std::string Features::summary() const {
  std::vector<std::string> parts;
  for (const Feature& feature : features_) {
    if (!feature.categories.empty())
      parts.push_back(fmt::format("{} ({})", feature.name, feature.categories.size()));
  }
  return fmt::format(
      "{} inputs: {} number(s){}{:.500}{}{:.1000}", width(), features_.size() - parts.size(),
      parts.empty() ? "" : ", and one-hot ", fmt::format("{}", fmt::join(parts, ", ")),
      unused_.empty() ? "" : ". Left out: ", fmt::format("{}", fmt::join(unused_, ", ")));
}

State Features::state_dict() const {
  State state;
  std::vector<double> scales;
  for (const Feature& feature : features_) {
    if (!feature.categories.empty())
      state.set_text(fmt::format("categories.{}", scales.size() / 2),
                     text_of_names(feature.categories));
    scales.insert(scales.end(), {feature.mean, feature.deviation});
  }
  if (!is_from_first_release_) state.set_integer("version", 2);
  state.set_text("columns", text_of_names(names()));
  const at::Tensor both = at::tensor(scales, at::kDouble).view({-1, 2});
  state.set_tensor("mean", both.select(1, 0).contiguous());
  state.set_tensor("std", both.select(1, 1).contiguous());
  return state;
}

void Features::load_state_dict(const State& state) {
  *this = {};
  is_from_first_release_ = !state.contains("version");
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
                               std::span<const int64_t> rows, bool standardizes, bool allows_unseen)
    : standardizes_(standardizes) {
  allows_unseen = allows_unseen || features.is_from_first_release();
  for (const auto& [name, categories, mean, deviation] : features.all()) {
    const size_t column = table.find(name).value();
    if (categories.empty()) {
      if (!allows_unseen) refuse_empty_column(table, rows, name);
      numbers_.push_back({column, width_++, {.mean = mean, .deviation = deviation}});
      continue;
    }
    if (table.columns[column].has_too_many) {
      throw InputError(fmt::format("{}: the column {} has over 100000 different values. Check it.",
                                   table.path.string(), quoted_cell(name)));
    }
    const ValueIndex index_of(categories);
    Category& category = categories_.emplace_back(column);
    const auto add = [&](const std::string& value) {
      int32_t index = index_in_any_form(index_of, value);
      if (is_missing_marker(value) && !index_of.has_exactly(value) &&
          (index < 0 || features.is_from_first_release()))
        index = index_of("");
      category.places.push_back(index < 0 ? -1 : width_ + index);
    };
    std::ranges::for_each(table.columns[column].values, add);
    const bool may_have_unseen = std::ranges::count(category.places, -1) > 0;
    add("");
    width_ += std::ssize(categories);
    if (may_have_unseen) report_unseen(category, table, rows, allows_unseen);
  }
}

void FeatureEncoder::report_unseen(const Category& category, const Table& table,
                                   std::span<const int64_t> rows, bool is_allowed) {
  std::vector<int64_t> unseen;
  bool has_seen = false;
  for (const int64_t row : rows) {
    const double cell = table.row(row)[category.column];
    if (std::isnan(cell)) continue;
    if (category.place_of(cell) < 0) {
      unseen.push_back(row);
    } else {
      has_seen = true;
    }
  }
  if (unseen.empty()) return;
  const std::string finding =
      fmt::format("{}: the column {} holds {}, which no training row has",
                  table.place(unseen.front()), quoted_cell(table.columns[category.column].name),
                  quoted_cell(table.text(unseen.front(), category.column)));
  // As when one file has "M" and "F", and the other "male" and "female".
  if (!has_seen && !is_allowed && unseen.size() >= kLeastRowsAllUnseen) {
    throw InputError(finding +
                     ", nor any of its other values. Spell them as in training, or set "
                     "data.allow_unseen to true if they are all new.");
  }
  // A Prediction tells of it.
  if (table.is_in_memory) return;
  note(fmt::format("{}. In {} such row(s), all of its inputs are 0.", finding, unseen.size()));
}

void FeatureEncoder::encode(CellStore::Row cells, float* x) const {
  for (const auto& [column, place, feature] : numbers_)
    x[place] = feature.input_for(cells[column], standardizes_);
  for (const Category& category : categories_) {
    if (const int64_t place = category.place_of(cells[category.column]); place >= 0) x[place] = 1;
  }
}

}  // namespace fulmen::detail
