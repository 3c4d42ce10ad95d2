#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/subset.h>
#include <fulmen/data/tensor_data.h>
#include <fulmen/formats/safetensors.h>

namespace fulmen {
namespace {

at::ScalarType usual_type(at::ScalarType type) {
  if (c10::isFloatingType(type)) return at::kFloat;
  return c10::isIntegralType(type, /*includeBool=*/false) ? at::kLong : type;
}

// Bytes would take eight times their memory as int64, so they are converted by the batch.
class NarrowTensors : public TensorDataset {
 public:
  NarrowTensors(const Batch& tensors, std::string source)
      : TensorDataset(detail::transformed(tensors, as_plain_integers), std::move(source)) {
    for (const auto& [name, tensor] : tensors) types_[name] = tensor.scalar_type();
  }

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    return detail::transformed(TensorDataset::load(rows, seed),
                               [&](const std::string& name, const at::Tensor& bits) {
                                 return bits.view(types_.at(name)).to(usual_type(types_.at(name)));
                               });
  }

 private:
  // LibTorch cannot select rows of every type, such as uint16.
  static at::Tensor as_plain_integers(const std::string& /*name*/, const at::Tensor& tensor) {
    const int64_t size = tensor.element_size();
    return size > 4 ? tensor
                    : tensor.view(size == 1   ? at::kByte
                                  : size == 2 ? at::kShort
                                              : at::kInt);
  }

  std::map<std::string, at::ScalarType> types_;
};

struct TensorFile {
  std::shared_ptr<const Dataset> dataset;
  detail::Samples samples;
};

// By their inputs alone, so that a sample is still known with a corrected label.
detail::Samples samples_in(const Batch& tensors, const std::filesystem::path& path) {
  std::vector<at::Tensor> inputs;
  for (const auto& [name, tensor] : tensors) {
    if (inputs.empty() || (name != "y" && name != "labels" && name != "sample_weight"))
      inputs.push_back(tensor);
  }
  return {path, detail::fingerprints_of_rows(inputs), std::vector<int32_t>(tensors.size())};
}

TensorFile read_tensor_file(const std::filesystem::path& path, const std::string& option) {
  detail::require_existing(path, option);
  const State file = read_safetensors(path);
  try {
    if (file.tensors().empty()) throw InputError("it holds no tensor. Save the samples in it.");
    // A batch's first tensor gives its size.
    const std::string first = file.tensors().contains("x") ? "x" : file.tensors().begin()->first;
    Batch tensors{{first, file.tensor(first)}};
    if (tensors[first].numel() == 0)
      throw InputError(fmt::format("'{}' is empty. Save at least one sample.", first));
    bool has_narrow = false;
    for (const auto& [name, tensor] : file.tensors()) {
      const at::ScalarType type = usual_type(tensor.scalar_type());
      const bool is_narrow = c10::elementSize(type) > c10::elementSize(tensor.scalar_type());
      tensors.set(name, is_narrow ? tensor : tensor.to(type));
      has_narrow = has_narrow || is_narrow;
    }
    return {has_narrow ? std::make_shared<NarrowTensors>(tensors, path.string())
                       : std::make_shared<TensorDataset>(tensors, path.string()),
            samples_in(tensors, path)};
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace

void TensorDataOptions::describe(Schema& schema) {
  schema.field("train", train, "Safetensors file to train on; built-in models want x and y");
  schema.field("val", val, "The same, to validate on");
  schema.field("test", test, "The same, to test on");
  schema.field("predict", predict, "Safetensors file to predict for; by default the test file");
  detail::describe_allow_overlap(schema, allow_overlap);
  loader.describe(schema);
}

TensorData::TensorData(const Options& options)
    : options_(checked(options, "data")),
      holdout_({.from_end = true, .allow_overlap = options_.allow_overlap}) {}

// A slip in a path should show before the fit, but a checkpoint predicts without its author's
// files.
void TensorData::setup(Stage stage) {
  for (const auto& [path, option] :
       {std::pair(options_.train, "data.train"), std::pair(options_.val, "data.val"),
        std::pair(options_.test, "data.test"), std::pair(options_.predict, "data.predict")}) {
    if (path && stage == Stage::fit) detail::require_existing(*path, option);
  }
}

std::optional<DataLoader> TensorData::train_dataloader() {
  if (!options_.train) return std::nullopt;
  const TensorFile file = read_tensor_file(*options_.train, "data.train");
  holdout_.split(file.samples);
  holdout_.begin_training();
  return DataLoader(file.dataset, options_.loader);
}

std::optional<DataLoader> TensorData::loader_to_score(
    const std::optional<std::filesystem::path>& path, const std::string& option) const {
  if (!path) return std::nullopt;
  const TensorFile file = read_tensor_file(*path, option);
  return DataLoader(detail::subset_of(file.dataset, holdout_.rows_to_score(file.samples, option)),
                    detail::for_evaluation(options_.loader));
}

std::optional<DataLoader> TensorData::val_dataloader() {
  return loader_to_score(options_.val, "data.val");
}

std::optional<DataLoader> TensorData::test_dataloader() {
  return loader_to_score(options_.test, "data.test");
}

std::optional<DataLoader> TensorData::predict_dataloader() {
  const auto& path = options_.predict ? options_.predict : options_.test;
  if (!path) return std::nullopt;
  return DataLoader(
      read_tensor_file(*path, options_.predict ? "data.predict" : "data.test").dataset,
      detail::for_evaluation(options_.loader));
}

}  // namespace fulmen
