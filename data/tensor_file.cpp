#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/tensor_file.h>

#include <numeric>

namespace fulmen::detail {
namespace {

constexpr std::string_view kLengths = ".lengths";

at::ScalarType usual_type(at::ScalarType type) {
  if (c10::isFloatingType(type)) return at::kFloat;
  return c10::isIntegralType(type, /*includeBool=*/false) ? at::kLong : type;
}

struct TensorColumn {
  std::string name;
  /// Bytes would take eight times their memory as int64, so they are converted by the batch.
  at::Tensor values;
  /// Of rows that differ in length: where each starts, and where the last ends.
  std::vector<int64_t> starts;
  double padding = 0;
  /// The type that it has in a batch.
  at::ScalarType type = at::kFloat;

  bool is_plain() const { return starts.empty() && values.scalar_type() == type; }
  int64_t size() const { return starts.empty() ? values.size(0) : std::ssize(starts) - 1; }
  at::Tensor row(int64_t index) const { return values.slice(0, starts[index], starts[index + 1]); }

  // LibTorch cannot select rows of every type, such as uint16.
  at::Tensor selected(std::span<const int64_t> rows) const {
    const int64_t bytes = values.element_size();
    const at::Tensor bits = bytes > 4 ? values
                                      : values.view(bytes == 1   ? at::kByte
                                                    : bytes == 2 ? at::kShort
                                                                 : at::kInt);
    return bits.index_select(0, at::tensor(at::IntArrayRef(rows.data(), rows.size())))
        .view(values.scalar_type())
        .to(type);
  }

  at::Tensor padded(std::span<const int64_t> rows, bool is_on_left) const {
    std::vector<int64_t> shape = values.sizes().vec();
    shape[0] = 0;
    for (const int64_t index : rows)
      shape[0] = std::max(shape[0], starts[index + 1] - starts[index]);
    shape.insert(shape.begin(), std::ssize(rows));
    at::Tensor batch = at::full(shape, padding, type);
    for (int64_t place = 0; place < std::ssize(rows); ++place) {
      const at::Tensor own = row(rows[place]);
      batch[place].narrow(0, is_on_left ? shape[1] - own.size(0) : 0, own.size(0)).copy_(own);
    }
    return batch;
  }
};

class TensorRows : public Dataset {
 public:
  TensorRows(std::vector<TensorColumn> columns, bool pads_left, std::string source)
      : columns_(std::move(columns)), pads_left_(pads_left), source_(std::move(source)) {}

  int64_t size() const override { return columns_.front().size(); }
  std::string source() const override { return source_; }
  Batch load(std::span<const int64_t> rows, uint64_t /*seed*/) const override {
    Batch batch;
    for (const TensorColumn& column : columns_) {
      batch.set(column.name,
                column.starts.empty() ? column.selected(rows) : column.padded(rows, pads_left_));
    }
    return batch;
  }

 private:
  std::vector<TensorColumn> columns_;
  bool pads_left_;
  std::string source_;
};

std::vector<int64_t> starts_of_rows(const State& file, const std::string& name) {
  const std::string key = name + std::string(kLengths);
  if (!file.tensors().contains(key)) return {};
  const at::Tensor& given = file.tensor(key);
  const int64_t total = file.tensor(name).size(0);
  const at::Tensor lengths = given.to(at::kLong).contiguous();
  if (given.dim() != 1 || given.is_floating_point() || !lengths.equal(lengths.clamp(0, total)) ||
      lengths.sum().item<int64_t>() != total) {
    throw InputError(fmt::format(
        "'{}' must list the length of each sample's row, and those must add up to the {} of '{}'.",
        key, total, name));
  }
  std::vector<int64_t> starts(lengths.numel() + 1);
  const auto* first = lengths.const_data_ptr<int64_t>();
  std::partial_sum(first, first + lengths.numel(), starts.begin() + 1);
  return starts;
}

bool is_label(const std::string& name) { return name == "y" || name == "labels"; }

std::vector<TensorColumn> columns_in(const State& file, const RowFormat& format) {
  std::vector<TensorColumn> columns;
  for (const auto& [name, tensor] : file.tensors()) {
    if (name.ends_with(kLengths) &&
        file.tensors().contains(name.substr(0, name.size() - kLengths.size())))
      continue;
    if (tensor.dim() == 0)
      throw InputError(fmt::format("'{}' has no rows. Give it one for each sample.", name));
    const bool is_kept = format.keeps_float64 && tensor.scalar_type() == at::kDouble;
    const at::ScalarType type = is_kept ? at::kDouble : usual_type(tensor.scalar_type());
    const bool is_narrow = c10::elementSize(type) > c10::elementSize(tensor.scalar_type());
    const double usual = is_label(name) && type == at::kLong ? -100 : 0;
    // A batch's first tensor gives its size.
    columns.insert(name == "x" ? columns.begin() : columns.end(),
                   {name, is_narrow ? tensor : tensor.to(type), starts_of_rows(file, name),
                    format.padding.contains(name) ? format.padding.at(name) : usual, type});
  }
  if (columns.empty()) throw InputError("it holds no tensor. Save the samples in it.");
  const TensorColumn& first = columns.front();
  if (first.values.numel() == 0)
    throw InputError(fmt::format("'{}' is empty. Save at least one sample.", first.name));
  for (const TensorColumn& column : columns) {
    if (column.size() == first.size()) continue;
    throw InputError(
        fmt::format("'{}' has {} rows, but '{}' has {}. Give both one for each sample.",
                    column.name, column.size(), first.name, first.size()));
  }
  return columns;
}

// Not the labels, so that a sample is still known with a corrected one; and not what the training
// file lacks, which the model cannot have read.
std::vector<std::string> inputs_among(const std::vector<TensorColumn>& columns,
                                      const std::vector<std::string>& known_by) {
  std::vector<std::string> names;
  for (const TensorColumn& column : columns) {
    if (names.empty() || (!is_label(column.name) && column.name != "sample_weight"))
      names.push_back(column.name);
  }
  const auto is_there = [&](const std::string& name) {
    return std::ranges::count(names, name) > 0;
  };
  return !known_by.empty() && std::ranges::all_of(known_by, is_there) ? known_by : names;
}

std::vector<uint64_t> fingerprints_of_samples(const std::vector<TensorColumn>& columns,
                                              const std::vector<std::string>& names) {
  std::vector<at::Tensor> inputs;
  for (const TensorColumn& column : columns) {
    if (std::ranges::count(names, column.name) == 0) continue;
    std::vector<int64_t> hashes;
    for (int64_t row = 0; row + 1 < std::ssize(column.starts); ++row)
      hashes.push_back(static_cast<int64_t>(fingerprint(bytes_of(column.row(row)))));
    inputs.push_back(column.starts.empty() ? column.values : at::tensor(hashes));
  }
  return fingerprints_of_rows(inputs);
}

}  // namespace

TensorFile::TensorFile(const std::filesystem::path& path, const RowFormat& format,
                       const std::vector<std::string>& known_by) {
  const State file = read_safetensors(path);
  std::vector<TensorColumn> columns;
  try {
    columns = columns_in(file, format);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
  inputs = inputs_among(columns, known_by);
  samples = {path, fingerprints_of_samples(columns, inputs),
             std::vector<int32_t>(columns.front().size())};
  if (!std::ranges::all_of(columns, &TensorColumn::is_plain)) {
    dataset = std::make_shared<TensorRows>(std::move(columns), format.pads_left, path.string());
    return;
  }
  // The loader starts no thread for a TensorDataset that loads quickly.
  Batch tensors;
  for (const TensorColumn& column : columns) tensors.set(column.name, column.values);
  dataset = std::make_shared<TensorDataset>(tensors, path.string());
}

}  // namespace fulmen::detail
