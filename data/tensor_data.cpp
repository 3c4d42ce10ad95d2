#include <fmt/format.h>
#include <fulmen/core/error.h>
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

std::optional<DataLoader> open(const std::optional<std::filesystem::path>& path,
                               const DataLoaderOptions& options) {
  if (!path) return std::nullopt;
  const State file = read_safetensors(*path);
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
    return DataLoader(has_narrow ? std::make_shared<NarrowTensors>(tensors, path->string())
                                 : std::make_shared<TensorDataset>(tensors, path->string()),
                      options);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path->string(), error.what()));
  }
}

}  // namespace

void TensorDataOptions::describe(Schema& schema) {
  schema.field("train", train, "Safetensors file to train on; built-in models want x and y")
      .must_exist();
  schema.field("val", val, "The same, to validate on").must_exist();
  schema.field("test", test, "The same, to test on").must_exist();
  schema.field("predict", predict, "Safetensors file to predict for; by default the test file")
      .must_exist();
  loader.describe(schema);
}

TensorData::TensorData(const Options& options) : options_(checked(options, "data")) {}

std::optional<DataLoader> TensorData::train_dataloader() {
  return open(options_.train, options_.loader);
}

std::optional<DataLoader> TensorData::val_dataloader() {
  return open(options_.val, detail::for_evaluation(options_.loader));
}

std::optional<DataLoader> TensorData::test_dataloader() {
  return open(options_.test, detail::for_evaluation(options_.loader));
}

std::optional<DataLoader> TensorData::predict_dataloader() {
  return open(options_.predict ? options_.predict : options_.test,
              detail::for_evaluation(options_.loader));
}

}  // namespace fulmen
