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

}  // namespace

bool PredictionColumns::add_classes(std::vector<OutputColumn>& columns, const std::string& name,
                                    const at::Tensor& values) {
  std::optional<ClassReader::Result> classes = classes_.read(name, values);
  if (!classes) return false;
  columns.push_back({"prediction", std::move(classes->names)});
  const at::Tensor& chances = classes->probabilities;
  for (int64_t label = 0; chances.defined() && label < chances.size(1); ++label) {
    columns.push_back(
        {"probability_" + classes_.name_of(label), cells_of<float>(chances.select(1, label))});
  }
  return true;
}

void PredictionColumns::add_tensors(std::vector<OutputColumn>& columns, const Batch& prediction,
                                    int64_t samples) {
  const std::string main = main_output(prediction);
  for (const auto& [name, tensor] : prediction) {
    if (!tensor.defined()) continue;
    const at::Tensor rows = unsqueezed(tensor, samples);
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
    } else if (name != main || !add_classes(columns, name, values)) {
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
