#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/data/names_state.h>
#include <fulmen/tables/cell_block.h>
#include <fulmen/tables/target.h>

#include <cmath>
#include <numeric>
#include <set>

namespace fulmen {

void TargetOptions::describe(Schema& schema) {
  schema.field("task", task, "auto takes text, and the numbers 0, 1, 2 and so on, for classes")
      .one_of({"auto", "classification", "regression"});
  schema.field(
      "classes", classes,
      "The classes in the order of their labels, the positive one last; by default sorted");
  schema.field("class_weights", class_weights, "What each class weighs in the training loss")
      .above(0);
  schema.field("standardize_target", standardize_target,
               "Train on a real target at mean 0 and deviation 1; results keep its own units");
}

namespace detail {
namespace {

// More different whole numbers than this are counts or amounts.
constexpr size_t kMostNumberedClasses = 100;

// Where the others have many rows, it is likely a slip, and it changes what F1 and AUROC mean.
void warn_of_class_with_one_row(const Table& table, size_t column) {
  const Column& own = table.columns[column];
  if (own.kind != ColumnKind::category || table.size() < 10 * std::ssize(own.values)) return;
  std::vector<int64_t> counts(own.values.size());
  for (int64_t row = 0; row < table.size(); ++row) {
    const double code = table.row(row)[column];
    if (!std::isnan(code)) ++counts[static_cast<size_t>(code)];
  }
  const size_t rare = std::ranges::find(counts, 1) - counts.begin();
  if (rare == counts.size()) return;
  int64_t row = 0;
  while (table.text(row, column) != own.values[rare]) ++row;
  warn(fmt::format("{}: no other row has the class {}. If it is a slip, correct it.",
                   table.place(row), quoted_cell(own.values[rare])));
}

}  // namespace

ClassWeights Codec<ClassWeights>::read(const Node& node) {
  if (node.is_map()) return {false, Codec<std::map<std::string, double>>::read(node)};
  if (lowercase(node.text) != "balanced") refuse_value(node, "balanced, or a map such as {yes: 5}");
  return {true};
}

Node Codec<ClassWeights>::write(const ClassWeights& weights) {
  return weights.balanced ? Node::string("balanced")
                          : Codec<std::map<std::string, double>>::write(weights.by_class);
}

Target::Target(std::string name, TargetOptions options)
    : name_(std::move(name)), options_(std::move(options)) {
  const std::vector<std::string>& classes = options_.classes;
  if (classes.empty()) return;
  if (options_.task == "regression")
    throw OptionError("data.classes", "is set, but the task is regression. Leave one out.");
  if (std::set(classes.begin(), classes.end()).size() < std::max<size_t>(classes.size(), 2))
    throw OptionError("data.classes", "must list two classes or more, each once.");
  info_.classes = classes;
}

std::map<std::string, std::string> Target::fixed_options() const {
  return {{"target", name_},
          {"task", options_.task},
          {"classes", text_of_names(options_.classes)},
          {"standardize_target", fmt::format("{}", options_.standardize_target)}};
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

std::vector<std::string> Target::numbered_classes(const Table& table, size_t column) const {
  std::set<double> numbers;
  for (int64_t row = 0; row < table.size() && options_.task == "auto"; ++row) {
    const double number = table.row(row)[column];
    if (std::isnan(number)) continue;
    numbers.insert(number);
    if (number != std::floor(number) || numbers.size() > kMostNumberedClasses) return {};
  }
  // Where each number is its own label, a model may still take them for amounts.
  if (!numbers.empty() && *numbers.begin() == 0 &&
      *numbers.rbegin() + 1 == static_cast<double>(numbers.size())) {
    std::vector<std::string> classes(numbers.size());
    for (size_t label = 0; label < classes.size(); ++label) classes[label] = std::to_string(label);
    return classes;
  }
  if (!numbers.empty() && numbers.size() <= 10) {
    warn(fmt::format(
        "the target {} holds only {}, and is taken for an amount. Set data.task to classification "
        "if those are classes, or else to regression.",
        quoted_cell(name_), fmt::join(numbers, ", ")));
  }
  return {};
}

void Target::find_classes(const Table& table) {
  if (is_known()) return;
  const size_t index = table.find(name_).value();
  const Column& column = table.columns[index];
  std::vector<std::string> classes =
      column.kind == ColumnKind::number ? numbered_classes(table, index) : column.values;
  sort_values(classes);
  const auto refuse = [&](std::string_view problem) {
    throw OptionError("data.target", fmt::format("names the column {} of {}, which {}",
                                                 quoted_cell(name_), table.path.string(), problem));
  };
  if (classes.size() == 1)
    refuse(fmt::format("holds only {}. There is nothing to learn.", quoted_cell(classes.front())));
  if (column.has_too_many ||
      (classes.size() > 20 && 2 * std::ssize(classes) > table.size() && options_.task == "auto")) {
    refuse("has another value in most rows. Name a column of classes or of numbers.");
  }
  warn_of_similar_values(name_, classes);
  warn_of_class_with_one_row(table, index);
  info_.is_regression = classes.empty();
  info_.classes = std::move(classes);
}

std::vector<double> Target::values_in(const Table& table, bool is_lenient) const {
  std::vector<double> values(table.size(), NAN);
  const std::optional<size_t> index = table.find(name_);
  if (!index) return values;
  const Column& column = table.columns[*index];
  const ValueIndex label_of(info_.classes);
  std::vector<double> by_code;
  by_code.reserve(column.values.size());
  for (const std::string& value : column.values)
    by_code.push_back(is_class() ? label_of(value) : parse_number(value).value_or(NAN));
  for (int64_t row = 0; row < table.size(); ++row) {
    const double cell = table.row(row)[*index];
    if (std::isnan(cell) || column.has_too_many) continue;
    values[row] = column.kind == ColumnKind::number ? cell : by_code[static_cast<size_t>(cell)];
    if (!is_class() || values[row] >= 0) continue;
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

void Target::weigh_classes(const std::vector<double>& counts) {
  const ClassWeights& given = options_.class_weights.value();
  info_.class_weights.assign(counts.size(), 1);
  const double mean =
      std::reduce(counts.begin(), counts.end()) / static_cast<double>(counts.size());
  for (size_t label = 0; label < counts.size() && given.balanced; ++label)
    info_.class_weights[label] = mean / std::max(counts[label], 1.0);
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

void Target::fit(const std::vector<double>& values) {
  warn_if_unused(options_.class_weights && !is_class(), "data.class_weights", "in a regression");
  warn_if_unused(options_.standardize_target && is_class(), "data.standardize_target",
                 "on classes");
  if (is_class() && options_.class_weights) {
    std::vector<double> counts(info_.classes.size());
    for (const double label : values) ++counts[static_cast<size_t>(label)];
    weigh_classes(counts);
  }
  if (is_class() || !options_.standardize_target) return;
  const auto count = static_cast<double>(values.size());
  info_.target_mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += std::pow(value - info_.target_mean, 2);
  info_.target_std = squares > 0 ? std::sqrt(squares / count) : 1;
}

at::Tensor Target::tensor_of(std::vector<double> values) const {
  const at::Tensor all = at::from_blob(values.data(), {std::ssize(values)}, at::kDouble);
  return is_class() ? all.nan_to_num_(-100).to(at::kLong)
                    : all.sub_(info_.target_mean).div_(info_.target_std).to(at::kFloat);
}

std::optional<at::Tensor> Target::weights_of(const at::Tensor& labels, bool is_training) const {
  if (info_.class_weights.empty()) return std::nullopt;
  if (!is_training) return labels.new_ones(labels.sizes(), at::kFloat);
  return at::tensor(info_.class_weights, at::kDouble).to(at::kFloat).index_select(0, labels);
}

State Target::state_dict() const {
  State state;
  state.set_text("classes", text_of_names(info_.classes));
  state.set_number("mean", info_.target_mean);
  state.set_number("std", info_.target_std);
  if (!info_.class_weights.empty())
    state.set_tensor("class_weights", at::tensor(info_.class_weights, at::kDouble));
  return state;
}

void Target::load_state_dict(const State& state) {
  info_ = {.classes = names_of_text(state.text("classes")),
           .target_mean = state.number("mean"),
           .target_std = state.number("std")};
  info_.is_regression = info_.classes.empty();
  if (!options_.class_weights || !is_class()) return;
  // Weights that are typed may be changed for the rest of a run.
  if (!options_.class_weights->balanced || !state.contains("class_weights")) {
    weigh_classes(std::vector<double>(info_.classes.size(), 1));
    warn_if_unused(options_.class_weights->balanced, "data.class_weights",
                   "on a checkpoint that was trained without them");
    return;
  }
  for (const at::Tensor& weight : state.tensor("class_weights").unbind())
    info_.class_weights.push_back(weight.item<double>());
}

}  // namespace detail
}  // namespace fulmen
