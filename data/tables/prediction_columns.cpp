#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/prediction_columns.h>

#include <charconv>
#include <set>

namespace fulmen::detail {
namespace {

constexpr int64_t kMostOutputColumns = 100'000;

template <class T>
std::vector<T> cells_of(const at::Tensor& values) {
  const at::Tensor typed = values.to(c10::CppTypeToScalarType<T>()).contiguous();
  return {typed.const_data_ptr<T>(), typed.const_data_ptr<T>() + typed.numel()};
}

OutputColumn name_column(const DataModule& data, int64_t first, int64_t samples) {
  const std::string column = data.sample_name_column();
  OutputColumn::Texts names;
  std::vector<int64_t> numbers;
  for (int64_t index = first; index < first + samples; ++index) {
    const std::string name = column.empty() ? std::to_string(index) : data.name_of_sample(index);
    // A file's name need not be UTF-8, and Parquet's text must.
    names.emplace_back(utf8_length(name) == name.size() ? name : printable(name));
    // A column of the user's may be called "row" too.
    int64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (std::to_string(number) == name) numbers.push_back(number);
  }
  if ((column.empty() || column == "row") && numbers.size() == names.size())
    return {"row", numbers};
  return {column, names};
}

void add_numbers(std::vector<OutputColumn>& columns, const std::string& name,
                 const at::Tensor& values) {
  for (int64_t place = 0; place < values.size(1); ++place) {
    OutputColumn& column =
        columns.emplace_back(values.size(1) == 1 ? name : fmt::format("{}_{}", name, place));
    const at::Tensor cells = values.select(1, place);
    if (!cells.is_floating_point()) {
      column.cells = cells_of<int64_t>(cells);
    } else if (cells.scalar_type() == at::kDouble) {
      column.cells = cells_of<double>(cells);
    } else {
      column.cells = cells_of<float>(cells);
    }
  }
}

// The tensor that holds what the model says of the target.
std::string main_output(const Batch& prediction) {
  for (const char* name : {"logits", "output", "probabilities", "probs", "output.0"}) {
    if (prediction.contains(name)) return name;
  }
  return std::ranges::distance(prediction) == 1 ? prediction.begin()->first : "";
}

}  // namespace

Batch in_units_of_target(Batch prediction, const DataInfo& info) {
  const std::string main = main_output(prediction);
  if (!info.is_regression || main.empty() || (info.target_mean == 0 && info.target_std == 1))
    return prediction;
  const at::Tensor output = prediction[main];
  // float32 could not tell 1700000000 from 1700000060.
  if (output.defined() && (output.dim() == 0 || output.numel() == output.size(0)))
    prediction.set(main, output.to(at::kDouble) * info.target_std + info.target_mean);
  return prediction;
}

// A predict_step may have applied the softmax or the sigmoid itself.
at::Tensor PredictionColumns::probabilities_of(const std::string& name, const at::Tensor& scores) {
  const bool is_named_so = name.starts_with("prob");
  if (scores.size(1) == 1) {
    const at::Tensor positive = is_named_so ? scores : scores.sigmoid();
    return at::cat({positive.neg() + 1, positive}, 1);
  }
  if (is_named_so) return scores;
  if (name != "logits" && are_probabilities_.value_or(true) && !scores.isnan().all().item<bool>()) {
    // 16 bits add up only roughly, but so may the logits of a row or two. NaN fails neither test.
    const double slack = are_probabilities_ || scores.size(0) >= 4 ? 1e-2 : 1e-4;
    are_probabilities_ =
        !scores.lt(0).any().item<bool>() && !(scores.sum(1) - 1).abs().gt(slack).any().item<bool>();
  }
  return are_probabilities_.value_or(false) ? scores : scores.softmax(1);
}

bool PredictionColumns::add_classes(std::vector<OutputColumn>& columns, const std::string& name,
                                    const at::Tensor& values) {
  const std::vector<std::string>& classes = info_.classes;
  const auto name_of = [&](int64_t label) {
    return label >= 0 && label < std::ssize(classes) ? classes[label] : std::to_string(label);
  };
  const bool are_scores = values.is_floating_point();
  if (are_scores ? std::max<int64_t>(values.size(1), 2) < std::ssize(classes) : values.size(1) > 1)
    return false;
  const at::Tensor chances =
      are_scores ? probabilities_of(name, values.to(at::kFloat)) : at::Tensor();
  const std::vector<int64_t> labels = cells_of<int64_t>(are_scores ? chances.argmax(1) : values);
  const std::vector<int64_t> nans =
      are_scores ? cells_of<int64_t>(chances.isnan().any(1)) : std::vector<int64_t>(labels.size());
  OutputColumn::Texts names(labels.size());
  for (size_t row = 0; row < labels.size(); ++row) {
    if (nans[row] == 0) names[row] = name_of(labels[row]);
  }
  columns.push_back({"prediction", std::move(names)});
  for (int64_t label = 0; are_scores && label < chances.size(1); ++label)
    columns.push_back({"probability_" + name_of(label), cells_of<float>(chances.select(1, label))});
  return true;
}

void PredictionColumns::add_tensors(std::vector<OutputColumn>& columns, const Batch& prediction,
                                    int64_t samples) {
  const std::string main = main_output(prediction);
  for (const auto& [name, tensor] : prediction) {
    if (!tensor.defined()) continue;
    // A model that ends in squeeze() gives a lone sample no dimension, or only that of its classes.
    const bool is_squeezed = tensor.dim() == 0 || (samples == 1 && tensor.dim() == 1);
    const at::Tensor rows = is_squeezed ? tensor.unsqueeze(0) : tensor;
    if (rows.size(0) != samples || rows.numel() > kMostOutputColumns * samples) {
      throw InputError(fmt::format(
          "predict_step returns '{}' of shape [{}] for {} samples, which makes no table: that "
          "needs a row for each, of at most {} numbers. Pass --output NAME.safetensors to keep "
          "tensors.",
          name, fmt::join(tensor.sizes(), ", "), samples, kMostOutputColumns));
    }
    const at::Tensor values = rows.reshape({samples, -1});
    if (name == main && info_.is_regression && values.size(1) == 1) {
      add_numbers(columns, "prediction", values);
    } else if (name != main || info_.classes.empty() || !add_classes(columns, name, values)) {
      add_numbers(columns, name, values);
    }
  }
}

std::vector<OutputColumn> PredictionColumns::next(const DataModule& data, const Batch& prediction,
                                                  int64_t samples) {
  std::vector<OutputColumn> columns = {name_column(data, rows_, samples)};
  if (const auto text = samples == 1 ? data.render(prediction) : std::nullopt) {
    columns.push_back({"text", OutputColumn::Texts{text}});
  } else {
    add_tensors(columns, in_units_of_target(prediction, info_), samples);
  }
  std::vector<std::pair<std::string, size_t>> layout;
  std::set<std::string> names;
  for (OutputColumn& column : columns) {
    // A reader would take one of two columns with one name for the other.
    while (!names.insert(column.name).second) column.name += "_";
    layout.emplace_back(column.name, column.cells.index());
  }
  if (rows_ > 0 && layout != layout_) {
    throw InputError(
        "the predictions change their shape or type from batch to batch, so they make no table. "
        "Have predict_step return the same for each sample.");
  }
  layout_ = std::move(layout);
  rows_ += samples;
  return columns;
}

}  // namespace fulmen::detail
