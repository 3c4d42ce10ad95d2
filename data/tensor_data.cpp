#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/data/tensor_data.h>

namespace fulmen {
namespace {

at::Tensor in_usual_type(const at::Tensor& tensor) {
  if (tensor.is_floating_point()) return tensor.to(at::kFloat);
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) ? tensor.to(at::kLong)
                                                                          : tensor;
}

std::optional<DataLoader> open(const std::optional<std::filesystem::path>& path,
                               const DataLoaderOptions& options) {
  if (!path) return std::nullopt;
  const State file = read_safetensors(*path);
  try {
    if (!file.tensors().contains("x")) {
      throw InputError("there is no tensor 'x'. Save the inputs as 'x' and the targets as 'y'.");
    }
    Batch tensors{{"x", in_usual_type(file.tensor("x"))}};
    for (const auto& [name, tensor] : file.tensors()) {
      if (name != "x") tensors.set(name, in_usual_type(tensor));
    }
    if (tensors["x"].numel() == 0) throw InputError("'x' is empty. Save at least one sample.");
    return DataLoader(std::make_shared<TensorDataset>(std::move(tensors), path->string()), options);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path->string(), error.what()));
  }
}

}  // namespace

void TensorDataOptions::describe(Schema& schema) {
  schema.field("train", train, "Safetensors file with x and y to train on").must_exist();
  schema.field("val", val, "The same, to validate on").must_exist();
  schema.field("test", test, "The same, to test on").must_exist();
  schema
      .field("predict", predict, "Safetensors file with x to predict for; by default the test file")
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
