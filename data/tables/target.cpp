#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/data/names_state.h>
#include <fulmen/data/positive_class.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/spellings.h>
#include <fulmen/data/tables/target.h>
#include <fulmen/data/tables/target_classes.h>

#include <cmath>
#include <numeric>
#include <set>

namespace fulmen {

void TargetOptions::describe(Schema& schema) {
  schema.field("task", task, "auto decides by the target's values, and asks if they may be either")
      .one_of({"auto", "classification", "regression"});
  schema.field(
      "classes", classes,
      "The classes in the order of their labels, the positive one last; by default sorted");
  schema.field("class_weights", class_weights, "What each class weighs in the training loss")
      .above(0);
  schema.field("standardize_target", standardize_target,
               "Train on a real target at mean 0 and deviation 1, as is the default for a table; "
               "results keep its own units");
}

namespace detail {

ClassWeights Codec<ClassWeights>::read(const Node& node) {
  if (node.is_map()) return {false, Codec<std::map<std::string, double>>::read(node)};
  if (lowercase(node.text) != "balanced") refuse_value(node, "balanced, or a map such as {yes: 5}");
  return {true};
}

Node Codec<ClassWeights>::write(const ClassWeights& weights) {
  return weights.balanced ? Node::string("balanced")
                          : Codec<std::map<std::string, double>>::write(weights.by_class);
}

Target::Target(std::string name, TargetOptions options, bool may_be_pretrained)
    : name_(std::move(name)), options_(std::move(options)), may_be_pretrained_(may_be_pretrained) {
  const std::vector<std::string>& classes = options_.classes;
  if (classes.empty()) return;
  if (options_.task == "regression")
    throw OptionError("data.classes", "is set, but the task is regression. Leave one out.");
  if (std::set(classes.begin(), classes.end()).size() < std::max<size_t>(classes.size(), 2))
    throw OptionError("data.classes", "must list two classes or more, each once.");
  info_.classes = classes;
}

std::map<std::string, std::string> Target::fixed_options() const {
  return {{"target", name_}, {"task", options_.task}, {"classes", text_of_names(options_.classes)}};
}

TableRequest::Wanted Target::wanted(bool is_required) const {
  // In a file to predict for, the column may hold anything.
  const bool is_number = info_.is_regression || options_.task == "regression";
  const bool is_category = !is_required || is_class() || options_.task == "classification";
  return {name_,
          is_category ? (is_number ? ColumnKind::text : ColumnKind::category)
          : is_number ? ColumnKind::number
                      : ColumnKind::infer,
          is_required ? "data.target" : ""};
}

void Target::refuse_totals(const Table& table) const {
  if (!table.totals_row || is_from_first_release_) return;
  throw InputError(fmt::format(
      "{}: seems to sum up the rows above it. Set data.totals to drop, or to keep if it is a "
      "sample.",
      table.place(*table.totals_row)));
}

void Target::find_classes(const Table& table) {
  if (is_known()) return;
  refuse_totals(table);
  info_.classes = classes_of_target(table, table.find(name_).value(), options_);
  info_.is_regression = info_.classes.empty();
}

std::vector<double> Target::values_in(const Table& table, bool is_lenient) const {
  if (!is_lenient) refuse_totals(table);
  std::vector<double> values(table.size(), NAN);
  const std::optional<size_t> index = table.find(name_);
  if (!index) return values;
  const Column& column = table.columns[*index];
  const ValueIndex label_of(info_.classes);
  const auto value_of = [&](const std::string& text) -> double {
    if (!is_class()) return parse_number(text).value_or(NAN);
    const int32_t label = label_of(text);
    const bool is_missing = is_missing_marker(text) && !label_of.has_exactly(text) &&
                            (label < 0 || is_from_first_release_);
    return is_missing ? NAN : static_cast<double>(label);
  };
  std::vector<double> by_code(column.values.size());
  std::ranges::transform(column.values, by_code.begin(), value_of);
  // Classes are read as numbers only from the file that they were found in, and are sorted.
  std::vector<double> numbers;
  if (column.kind == ColumnKind::number) {
    for (const std::string& name : info_.classes) numbers.push_back(parse_number(name).value());
  }
  for (int64_t row = 0; row < table.size(); ++row) {
    const double cell = table.row(row)[*index];
    if (std::isnan(cell) || column.has_too_many) continue;
    if (column.kind == ColumnKind::number) {
      values[row] =
          is_class()
              ? static_cast<double>(std::ranges::lower_bound(numbers, cell) - numbers.begin())
              : cell;
      continue;
    }
    values[row] = by_code[static_cast<size_t>(cell)];
    if (!is_class() || values[row] != -1) continue;
    values[row] = NAN;
    if (is_lenient) continue;
    throw InputError(printable(fmt::format(
        "{}: the class {} is not one that the model is trained on. {:.1000} To add a class, list "
        "all in data.classes.",
        table.place(row), quoted_cell(table.text(row, *index)),
        suggest(table.text(row, *index), info_.classes))));
  }
  return values;
}

void Target::weigh_classes() {
  const ClassWeights& given = options_.class_weights.value();
  info_.class_weights.assign(info_.classes.size(), 1);
  const double mean =
      std::reduce(counts_.begin(), counts_.end()) / static_cast<double>(info_.classes.size());
  for (size_t label = 0; label < counts_.size() && given.balanced; ++label)
    info_.class_weights.at(label) = mean / std::max(counts_[label], 1.0);
  const ValueIndex label_of(info_.classes);
  for (const auto& [name, weight] : given.by_class) {
    if (label_of(name) < 0) {
      throw OptionError("data.class_weights",
                        printable(fmt::format("has '{}', which is no class. {:.1000}", name,
                                              suggest(name, info_.classes))));
    }
    info_.class_weights[label_of(name)] = weight;
  }
}

void Target::standardize(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += std::pow(value - mean, 2);
  const double deviation = squares > 0 ? std::sqrt(squares / count) : 1;
  if (!std::isfinite(squares))
    throw OptionError("data.target", "names a column of numbers too large to square. Scale them.");
  const bool is_near_one = std::abs(mean) <= 10 && deviation <= 10 && deviation >= 0.01;
  if (!options_.standardize_target.value_or(!may_be_pretrained_ || !is_near_one)) return;
  info_.target_mean = mean;
  info_.target_std = deviation;
}

void Target::fit(const std::vector<double>& values) {
  if (!is_class()) {
    if (options_.class_weights) {
      throw OptionError("data.class_weights",
                        "is set, but the target is a real number. Leave it out, or set data.task "
                        "to classification.");
    }
    standardize(values);
    return;
  }
  warn_if_unused(options_.standardize_target.value_or(false), "data.standardize_target",
                 "on classes");
  counts_.assign(info_.classes.size(), 0);
  for (const double label : values) ++counts_[static_cast<size_t>(label)];
  if (options_.class_weights) weigh_classes();
  if (options_.classes.empty()) info_.positive_class = positive_class_of(info_.classes, counts_);
}

Batch Target::batch_of(std::vector<double> values, bool is_training) const {
  const at::Tensor all = at::from_blob(values.data(), {std::ssize(values)}, at::kDouble);
  const at::Tensor y = is_class()
                           ? all.nan_to_num_(-100).to(at::kLong)
                           : all.sub_(info_.target_mean).div_(info_.target_std).to(at::kFloat);
  if (info_.class_weights.empty()) return {{"y", y}};
  const at::Tensor weights = at::tensor(info_.class_weights, at::kDouble).to(at::kFloat);
  return {
      {"y", y},
      {"sample_weight", is_training ? weights.index_select(0, y) : weights.new_ones(y.sizes())}};
}

State Target::state_dict() const {
  State state;
  state.set_text("classes", text_of_names(info_.classes));
  state.set_number("mean", info_.target_mean);
  state.set_number("std", info_.target_std);
  if (!is_from_first_release_) state.set_integer("positive_class", info_.positive_class);
  if (!counts_.empty()) state.set_tensor("class_counts", at::tensor(counts_, at::kDouble));
  if (!info_.class_weights.empty())
    state.set_tensor("class_weights", at::tensor(info_.class_weights, at::kDouble));
  return state;
}

void Target::load_state_dict(const State& state) {
  info_ = {.classes = names_of_text(state.text("classes")),
           .target_mean = state.number("mean"),
           .target_std = state.number("std")};
  info_.is_regression = info_.classes.empty();
  is_from_first_release_ = !state.contains("positive_class");
  if (!is_from_first_release_) info_.positive_class = state.integer("positive_class");
  const auto numbers_in = [&](const std::string& key) {
    std::vector<double> numbers;
    for (size_t label = 0; label < info_.classes.size() && state.contains(key); ++label)
      numbers.push_back(state.tensor(key)[static_cast<int64_t>(label)].item<double>());
    return numbers;
  };
  counts_ = numbers_in("class_counts");
  // The checkpoint's scale holds, since its weights predict in it.
  const bool is_scaled = info_.target_mean != 0 || info_.target_std != 1;
  warn_if_unused(!is_class() && options_.standardize_target.value_or(is_scaled) != is_scaled,
                 "data.standardize_target", "on a checkpoint, which keeps its own scale");
  if (!options_.class_weights || !is_class()) return;
  // The weights may be changed for the rest of a run.
  weigh_classes();
  if (!options_.class_weights->balanced || !counts_.empty()) return;
  if (state.contains("class_weights")) info_.class_weights = numbers_in("class_weights");
  warn_if_unused(!state.contains("class_weights"), "data.class_weights",
                 "on a checkpoint that was trained without them");
}

}  // namespace detail
}  // namespace fulmen
