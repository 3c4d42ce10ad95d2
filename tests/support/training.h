#pragma once

#include <fulmen/fulmen.h>

#include "support/errors.h"
#include "support/files.h"

namespace fulmen::test {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Options under which a Trainer neither prints nor writes.
inline TrainerOptions quiet(TrainerOptions options = {}) {
  if (!options.max_epochs && options.max_steps < 0) options.max_epochs = 1;
  options.enable_checkpointing = options.enable_progress_bar = false;
  options.enable_model_summary = options.logger = false;
  options.accelerator = test_accelerator();
  if (options.accelerator != "cpu" && !std::getenv("RANK")) options.devices = 1;
  // CMake runs the tests of the step once more on fulmen's CUDA kernels.
  if (const char* kernels = std::getenv("FULMEN_TEST_KERNELS")) options.update_kernels = kernels;
  return options;
}

template <class Made>
std::shared_ptr<Made> made(const typename Made::Options& options) {
  return std::make_shared<Made>(options);
}

/// One batch for each value, which it holds as "g".
inline DataLoader gradients_of(const std::vector<double>& values, int64_t batch_size = 1) {
  return DataLoader({{"g", at::tensor(values, at::kFloat)}}, {.batch_size = batch_size});
}

/// A module whose steps and optimizer are set by the test. As it stands it has one weight w at 0,
/// the loss g * w, and SGD at a rate of 1.
struct Probe : Module {
  explicit Probe(int64_t size = 1) : w(register_parameter("w", at::zeros({size}))) {}

  Loss training_step(const Batch& batch, int64_t index) override {
    return step ? step(batch, index) : Loss((batch["g"].mean() * w).sum());
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    if (validate) validate(batch);
  }
  Optimizers configure_optimizers() override {
    return optimizers ? optimizers() : std::make_unique<SGD>(parameters(), SGDOptions{.lr = 1});
  }
  double moved() const { return w.norm().item<double>(); }

  at::Tensor w;
  std::function<Loss(const Batch&, int64_t)> step;
  std::function<void(const Batch&)> validate;
  std::function<Optimizers()> optimizers;
};

/// A callback whose hooks are set by the test. It also keeps each step's outcome.
struct Spy : Callback {
  void on_after_backward(Context& context) override {
    if (after_backward) after_backward(context);
  }
  void on_before_optimizer_step(Context& /*context*/, Gradients& gradients) override {
    if (before_step) before_step(gradients);
  }
  void on_after_optimizer_step(Context& /*context*/, const StepOutcome& outcome) override {
    outcomes.push_back(outcome);
  }
  void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    if (batch_end) batch_end(context);
  }
  void on_train_epoch_end(Context& context) override {
    if (epoch_end) epoch_end(context);
  }

  std::vector<double> each(double StepOutcome::* field) const {
    std::vector<double> values;
    values.reserve(outcomes.size());
    for (const StepOutcome& outcome : outcomes) values.push_back(outcome.*field);
    return values;
  }

  std::function<void(Context&)> after_backward, batch_end, epoch_end;
  std::function<void(Gradients&)> before_step;
  std::vector<StepOutcome> outcomes;
};

inline const std::vector<std::string>& precisions() {
  static const std::vector<std::string> kAll = {"32-true", "64-true",   "16-mixed", "bf16-mixed",
                                                "16-true", "bf16-true", "O0",       "O1",
                                                "O2",      "O3"};
  return kAll;
}

/// Fits quietly, with `spy` as a callback.
inline Metrics fit(Module& module, const DataLoader& loader, TrainerOptions options,
                   const std::shared_ptr<Spy>& spy = nullptr) {
  if (spy) options.callbacks.push_back(spy);
  return Trainer(quiet(std::move(options))).fit(module, loader);
}

class InEveryPrecision : public testing::TestWithParam<std::string> {
 protected:
  static bool has_float16_weights() {
    return GetParam() == "16-true" || GetParam() == "O2" || GetParam() == "O3";
  }
  static bool has_16_bit_weights() { return has_float16_weights() || GetParam() == "bf16-true"; }
  /// How far rounding may take a weight near 1 from its exact value.
  static double rounding() {
    if (GetParam() == "bf16-true") return 8e-3;
    return has_float16_weights() ? 1e-3 : 1e-6;
  }

  static TrainerOptions tuned(TrainerOptions options = {}) {
    options.precision = GetParam();
    // O2's gradients are float16, so at the usual first scale even a gradient of 1 overflows.
    if (GetParam() == "O2") options.amp.init_scale = 256;
    return options;
  }
  Metrics fit_on(const DataLoader& loader, const TrainerOptions& options = {}) {
    return fit(probe, loader, tuned(options), spy);
  }

  Probe probe;
  std::shared_ptr<Spy> spy = std::make_shared<Spy>();
};

}  // namespace fulmen::test
