#pragma once

#include <fulmen/data/fixed_options.h>
#include <fulmen/trainer/metric_set.h>
#include <torch/nn/modules/linear.h>

namespace fulmen {

namespace detail {
class Labels;
}

struct MlpOptions {
  /// Empty, the data gives the first and the last, around `hidden_sizes`.
  std::vector<int64_t> sizes;
  std::string activation = "relu";
  std::string loss = "auto";
  std::optional<std::vector<int64_t>> hidden_sizes;
  MetricSetOptions scores;

  void describe(Schema& schema);
};

/// A multi-layer perceptron from "x" to "y". Logs `train_loss`, `val_loss` and `test_loss`, and for
/// class labels `val_acc` and `test_acc`. Predicts "output". Its own optimizer is Adam.
class Mlp : public Module, public detail::HasFixedOptions {
 public:
  using Options = MlpOptions;
  explicit Mlp(const Options& options);

  at::Tensor forward(const at::Tensor& input);

  void configure_for_data(const DataInfo& info) override;
  Loss training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t index) override;
  void test_step(const Batch& batch, int64_t index) override;
  Batch predict_step(const Batch& batch, int64_t index) override;
  Optimizers configure_optimizers() override;
  std::vector<detail::FixedOption> fixed_options() const override {
    return {detail::FixedOption::of("activation", options_.activation)};
  }

 private:
  void build(const std::vector<int64_t>& sizes);
  /// Nothing if 'y' holds real numbers or class probabilities, which go to `loss_on_numbers`.
  std::optional<detail::Labels> labels_in(const Batch& batch, const at::Tensor& output) const;
  at::Tensor loss_on_numbers(const at::Tensor& output, const at::Tensor& target) const;
  void evaluate(const Batch& batch, const std::string& split);

  Options options_;
  at::Tensor (*activation_)(const at::Tensor&);
  MetricSet metrics_;
  std::vector<torch::nn::Linear> layers_;
  bool is_regression_;
  /// On the CPU, if the data has them.
  at::Tensor class_weights_;
};

}  // namespace fulmen
