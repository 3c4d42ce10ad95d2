#pragma once

#include <fulmen/data/data_module.h>

namespace fulmen {

struct TensorDataOptions {
  std::optional<std::filesystem::path> train;
  std::optional<std::filesystem::path> val;
  std::optional<std::filesystem::path> test;
  std::optional<std::filesystem::path> predict;
  DataLoaderOptions loader;

  void describe(Schema& schema);
};

/// Safetensors files whose tensors have a row for each sample. Batches hold all of them by name.
/// Floating-point tensors become float32 and integer ones int64.
class TensorData : public DataModule {
 public:
  using Options = TensorDataOptions;
  explicit TensorData(const Options& options);

  std::optional<DataLoader> train_dataloader() override;
  std::optional<DataLoader> val_dataloader() override;
  std::optional<DataLoader> test_dataloader() override;
  std::optional<DataLoader> predict_dataloader() override;

 private:
  Options options_;
};

}  // namespace fulmen
