#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/tables/prediction_columns.h>

#include <numeric>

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
  std::vector<int64_t> numbers(samples);
  std::iota(numbers.begin(), numbers.end(), first);
  if (column.empty() || column == "row") return {"row", numbers};
  std::vector<std::string> names(samples);
  // A file's name need not be UTF-8, and Parquet's text must.
  std::ranges::transform(numbers, names.begin(), [&](int64_t index) {
    const std::string name = data.name_of_sample(index);
    return utf8_length(name) == name.size() ? name : printable(name);
  });
  return {column, names};
}

// A predict_step may have applied the softmax or the sigmoid itself.
at::Tensor probabilities_of(const std::string& name, const at::Tensor& scores) {
  const bool is_named_so = name.starts_with("prob");
  if (scores.size(1) == 1) {
    const at::Tensor positive = is_named_so ? scores : scores.sigmoid();
    return at::cat({positive.neg() + 1, positive}, 1);
  }
  const bool add_up =
      scores.ge(0).all().item<bool>() && (scores.sum(1) - 1).abs().lt(1e-4).all().item<bool>();
  return is_named_so || (add_up && name != "logits") ? scores : scores.softmax(1);
}

// False if the values are not a classifier's.
bool add_classes(std::vector<OutputColumn>& columns, const std::vector<std::string>& classes,
                 const std::string& name, const at::Tensor& values) {
  const auto name_of = [&](int64_t label) {
    return label >= 0 && label < std::ssize(classes) ? classes[label] : std::to_string(label);
  };
  const bool are_scores = values.is_floating_point();
  if (are_scores ? std::max<int64_t>(values.size(1), 2) < std::ssize(classes) : values.size(1) > 1)
    return false;
  const at::Tensor chances =
      are_scores ? probabilities_of(name, values.to(at::kFloat)) : at::Tensor();
  std::vector<std::string> names;
  for (const int64_t label : cells_of<int64_t>(are_scores ? chances.argmax(1) : values))
    names.push_back(name_of(label));
  columns.push_back({"prediction", std::move(names)});
  for (int64_t label = 0; are_scores && label < chances.size(1); ++label)
    columns.push_back({"probability_" + name_of(label), cells_of<float>(chances.select(1, label))});
  return true;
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

std::vector<OutputColumn> prediction_columns(const DataModule& data, const DataInfo& info,
                                             const Batch& prediction, int64_t first,
                                             int64_t samples) {
  std::vector<OutputColumn> columns = {name_column(data, first, samples)};
  if (const auto text = samples == 1 ? data.render(prediction) : std::nullopt) {
    columns.push_back({"text", std::vector{*text}});
    return columns;
  }
  const std::string main = main_output(prediction);
  for (const auto& [name, tensor] : prediction) {
    if (!tensor.defined()) continue;
    // A model that ends in squeeze() gives a lone sample no dimension.
    const at::Tensor rows = tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
    if (rows.size(0) != samples || rows.numel() > kMostOutputColumns * samples) {
      throw InputError(fmt::format(
          "predict_step returns '{}' of shape [{}] for {} samples, which makes no table: that "
          "needs "
          "a row for each, of at most {} numbers. Pass --output NAME.safetensors to keep tensors.",
          name, fmt::join(tensor.sizes(), ", "), samples, kMostOutputColumns));
    }
    const at::Tensor values = rows.reshape({samples, -1});
    if (name == main && info.is_regression && values.size(1) == 1) {
      add_numbers(columns, "prediction", values * info.target_std + info.target_mean);
    } else if (name != main || info.classes.empty() ||
               !add_classes(columns, info.classes, name, values)) {
      add_numbers(columns, name, values);
    }
  }
  return columns;
}

}  // namespace fulmen::detail
