#pragma once

#include <fulmen/trainer/callback.h>

#include <functional>

namespace fulmen {

struct LambdaCallbackOptions {
  std::function<void(Context&, Stage)> setup;
  std::function<void(Context&, Stage)> teardown;
  std::function<void(Context&, const std::exception&)> on_exception;
  std::function<void(Context&)> on_fit_start;
  std::function<void(Context&)> on_train_start;
  std::function<void(Context&)> on_train_epoch_start;
  std::function<void(Context&, const Batch&, int64_t)> on_train_batch_start;
  std::function<void(Context&)> on_before_zero_grad;
  std::function<void(Context&, const Loss&)> on_before_backward;
  std::function<void(Context&)> on_after_backward;
  std::function<void(Context&, Gradients&)> on_before_optimizer_step;
  std::function<void(Context&, const StepOutcome&)> on_after_optimizer_step;
  std::function<void(Context&, const Loss&, const Batch&, int64_t)> on_train_batch_end;
  std::function<void(Context&)> on_train_epoch_end;
  std::function<void(Context&)> on_train_end;
  std::function<void(Context&)> on_fit_end;
  std::function<void(Context&)> on_validation_start;
  std::function<void(Context&)> on_validation_epoch_start;
  std::function<void(Context&, const Batch&, int64_t)> on_validation_batch_start;
  std::function<void(Context&, const Batch&, int64_t)> on_validation_batch_end;
  std::function<void(Context&)> on_validation_epoch_end;
  std::function<void(Context&)> on_validation_end;
  std::function<void(Context&)> on_test_start;
  std::function<void(Context&)> on_test_epoch_start;
  std::function<void(Context&, const Batch&, int64_t)> on_test_batch_start;
  std::function<void(Context&, const Batch&, int64_t)> on_test_batch_end;
  std::function<void(Context&)> on_test_epoch_end;
  std::function<void(Context&)> on_test_end;
  std::function<void(Context&)> on_predict_start;
  std::function<void(Context&)> on_predict_epoch_start;
  std::function<void(Context&, const Batch&, int64_t)> on_predict_batch_start;
  std::function<void(Context&, const Batch&, const Batch&, int64_t)> on_predict_batch_end;
  std::function<void(Context&)> on_predict_epoch_end;
  std::function<void(Context&)> on_predict_end;
  std::function<void(Context&)> on_sanity_check_start;
  std::function<void(Context&)> on_sanity_check_end;

  /// Refuses each of these in a config, which cannot hold a function.
  static void describe(Schema& schema);
};

/// A callback made of functions, for those hooks that are given one:
///
///     LambdaCallback({.on_train_end = [](Context& context) { ... }})
class LambdaCallback final : public Callback {
 public:
  using Options = LambdaCallbackOptions;
  explicit LambdaCallback(Options options = {}) : options_(std::move(options)) {}

  bool uses_hook(std::string_view name) const override;

  void setup(Context& context, Stage stage) override { call(options_.setup, context, stage); }
  void teardown(Context& context, Stage stage) override { call(options_.teardown, context, stage); }
  void on_exception(Context& context, const std::exception& error) override {
    call(options_.on_exception, context, error);
  }
  void on_fit_start(Context& context) override { call(options_.on_fit_start, context); }
  void on_train_start(Context& context) override { call(options_.on_train_start, context); }
  void on_train_epoch_start(Context& context) override {
    call(options_.on_train_epoch_start, context);
  }
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override {
    call(options_.on_train_batch_start, context, batch, index);
  }
  void on_before_zero_grad(Context& context) override {
    call(options_.on_before_zero_grad, context);
  }
  void on_before_backward(Context& context, const Loss& loss) override {
    call(options_.on_before_backward, context, loss);
  }
  void on_after_backward(Context& context) override { call(options_.on_after_backward, context); }
  void on_before_optimizer_step(Context& context, Gradients& gradients) override {
    call(options_.on_before_optimizer_step, context, gradients);
  }
  void on_after_optimizer_step(Context& context, const StepOutcome& outcome) override {
    call(options_.on_after_optimizer_step, context, outcome);
  }
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override {
    call(options_.on_train_batch_end, context, loss, batch, index);
  }
  void on_train_epoch_end(Context& context) override { call(options_.on_train_epoch_end, context); }
  void on_train_end(Context& context) override { call(options_.on_train_end, context); }
  void on_fit_end(Context& context) override { call(options_.on_fit_end, context); }
  void on_validation_start(Context& context) override {
    call(options_.on_validation_start, context);
  }
  void on_validation_epoch_start(Context& context) override {
    call(options_.on_validation_epoch_start, context);
  }
  void on_validation_batch_start(Context& context, const Batch& batch, int64_t index) override {
    call(options_.on_validation_batch_start, context, batch, index);
  }
  void on_validation_batch_end(Context& context, const Batch& batch, int64_t index) override {
    call(options_.on_validation_batch_end, context, batch, index);
  }
  void on_validation_epoch_end(Context& context) override {
    call(options_.on_validation_epoch_end, context);
  }
  void on_validation_end(Context& context) override { call(options_.on_validation_end, context); }
  void on_test_start(Context& context) override { call(options_.on_test_start, context); }
  void on_test_epoch_start(Context& context) override {
    call(options_.on_test_epoch_start, context);
  }
  void on_test_batch_start(Context& context, const Batch& batch, int64_t index) override {
    call(options_.on_test_batch_start, context, batch, index);
  }
  void on_test_batch_end(Context& context, const Batch& batch, int64_t index) override {
    call(options_.on_test_batch_end, context, batch, index);
  }
  void on_test_epoch_end(Context& context) override { call(options_.on_test_epoch_end, context); }
  void on_test_end(Context& context) override { call(options_.on_test_end, context); }
  void on_predict_start(Context& context) override { call(options_.on_predict_start, context); }
  void on_predict_epoch_start(Context& context) override {
    call(options_.on_predict_epoch_start, context);
  }
  void on_predict_batch_start(Context& context, const Batch& batch, int64_t index) override {
    call(options_.on_predict_batch_start, context, batch, index);
  }
  void on_predict_batch_end(Context& context, const Batch& prediction, const Batch& batch,
                            int64_t index) override {
    call(options_.on_predict_batch_end, context, prediction, batch, index);
  }
  void on_predict_epoch_end(Context& context) override {
    call(options_.on_predict_epoch_end, context);
  }
  void on_predict_end(Context& context) override { call(options_.on_predict_end, context); }
  void on_sanity_check_start(Context& context) override {
    call(options_.on_sanity_check_start, context);
  }
  void on_sanity_check_end(Context& context) override {
    call(options_.on_sanity_check_end, context);
  }

 private:
  static void call(const auto& function, auto&... arguments) {
    if (function) function(arguments...);
  }

  Options options_;
};

}  // namespace fulmen
