#pragma once

#include <fulmen/trainer/metric_set.h>

namespace fulmen {

namespace detail {
class ResNetLayers;
}

struct ResNetOptions {
  int64_t depth = 20;
  std::optional<int64_t> width;
  int64_t in_channels = 1;
  int64_t num_classes = 10;
  std::string stem = "small";
  double label_smoothing = 0;
  MetricSetOptions scores;

  void describe(Schema& schema);
};

/// A residual network (He et al. 2016) from images "x" to labels "y", with torchvision's parameter
/// names. Logs `train_loss`, `val_loss`, `val_acc`, `test_loss` and `test_acc`, and predicts
/// "output". Its own optimizer is SGD with momentum.
class ResNet : public Module {
 public:
  using Options = ResNetOptions;
  explicit ResNet(const Options& options = {});

  /// Logits for images of shape [batch, channel, height, width].
  at::Tensor forward(const at::Tensor& images);

  void configure_for_data(const DataInfo& info) override;
  Loss training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t index) override;
  void test_step(const Batch& batch, int64_t index) override;
  Batch predict_step(const Batch& batch, int64_t index) override;
  Optimizers configure_optimizers() override;

 private:
  void check_input_shape(at::IntArrayRef shape) const;
  void evaluate(const Batch& batch, const std::string& split);

  Options options_;
  MetricSet metrics_;
  std::shared_ptr<detail::ResNetLayers> layers_;
};

}  // namespace fulmen
