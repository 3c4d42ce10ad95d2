#pragma once

#include <fulmen/data/built_in_data.h>
#include <fulmen/data/holdout.h>

namespace fulmen {

struct TensorDataOptions {
  std::optional<std::filesystem::path> train;
  std::optional<std::filesystem::path> val;
  std::optional<std::filesystem::path> test;
  std::optional<std::filesystem::path> predict;
  DataLoaderOptions loader = {.shuffle = true};
  bool allow_overlap = false;

  void describe(Schema& schema);
};

/// Safetensors files whose tensors have a row for each sample. Batches hold all of them by name.
/// Floating-point tensors become float32 and integer ones int64.
class TensorData : public detail::BuiltInData {
 public:
  using Options = TensorDataOptions;
  explicit TensorData(const Options& options);

  void setup(Stage stage) override;
  std::optional<DataLoader> train_dataloader() override;
  std::optional<DataLoader> val_dataloader() override;
  std::optional<DataLoader> test_dataloader() override;
  std::optional<DataLoader> predict_dataloader() override;

  State state_dict() const override { return holdout_.state_dict(); }
  void load_state_dict(const State& state) override { load_split(state); }
  void load_split(const State& state) override { holdout_.load_state_dict(state); }

 private:
  std::optional<DataLoader> loader_to_score(const std::optional<std::filesystem::path>& path,
                                            const std::string& option) const;

  Options options_;
  detail::Holdout holdout_;
};

}  // namespace fulmen
