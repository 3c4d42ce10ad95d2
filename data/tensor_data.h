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
  /// By default, the loader's.
  std::optional<int64_t> val_batch_size, test_batch_size, predict_batch_size;
  /// What fills up the shorter rows of each tensor whose rows differ in length.
  std::map<std::string, double> padding;
  std::string padding_side = "right";
  bool keep_float64 = false;

  void describe(Schema& schema);
};

/// Safetensors files whose tensors have a row for each sample. Batches hold all of them by name.
/// Floating-point tensors become float32 and integer ones int64. Rows of different lengths are
/// padded to the batch's longest.
class TensorData : public detail::BuiltInData {
 public:
  using Options = TensorDataOptions;
  explicit TensorData(const Options& options);

  void setup(Stage stage) override;
  State state_dict() const override;
  void load_state_dict(const State& state) override { load_split(state); }
  void load_split(const State& state) override;

 private:
  std::optional<DataLoader> loader_of(detail::Split split) override;

  Options options_;
  detail::Holdout holdout_;
  /// The tensors by which the record knows a sample.
  std::vector<std::string> inputs_;
};

}  // namespace fulmen
