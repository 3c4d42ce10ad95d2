#pragma once

#include <fulmen/plugins/step_outcome.h>
#include <fulmen/precision/gradients.h>
#include <fulmen/trainer/context.h>

#include <exception>

namespace fulmen {

/// What `training_step` returns: `return loss;`, `return {loss, batch.size()};`, or `return {};`
/// to pass the batch over. A window's gradient is the mean over its batches, weighted by `weight`.
struct Loss {
  Loss() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): `return loss;` should just work.
  Loss(at::Tensor loss) : Loss(std::move(loss), 1) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Loss(at::Tensor loss, Number share)
      : value(std::move(loss)), weight(static_cast<double>(share)) {}

  bool is_passed_over() const { return !value.defined() || weight == 0; }

  at::Tensor value;
  double weight = 0;
};

/// The hooks that modules and callbacks share, with Lightning's names and in its order. Each is
/// called on the callbacks first, then on the module.
class Hooks : public Stateful {
 public:
  /// A hook that a class overrides is called unless this returns false, as for an option that is
  /// off. It is asked once for each run. The step is faster if no hook reads its gradients.
  virtual bool uses_hook(std::string_view /*name*/) const { return true; }

  /// True lets a GPU go on to the next batch before the host knows how the step went, though this
  /// class has hooks in the step. There `on_before_optimizer_step` and the module's clip are then
  /// called for a step that has overflowed too, which changes no weight whatever they do; and
  /// `on_after_optimizer_step` is called as by `Context::later`. Treat every rank's gradients
  /// alike.
  virtual bool runs_ahead() const { return false; }

  virtual void setup(Context& context, Stage stage);
  virtual void teardown(Context& context, Stage stage);
  /// The run is failing, or a signal has Interrupted it; `teardown` follows.
  virtual void on_exception(Context& context, const std::exception& error);

  /// Follows `setup` when the call has a `ckpt_path` or a `weights_path`. The weights are in
  /// `checkpoint` under "model", and are loaded next: give the module the tensors and shapes that
  /// they need, or change them.
  virtual void on_load_checkpoint(Context& context, State& checkpoint);

  virtual void on_fit_start(Context& context);
  virtual void on_train_start(Context& context);
  virtual void on_train_epoch_start(Context& context);
  virtual void on_train_batch_start(Context& context, const Batch& batch, int64_t index);
  virtual void on_before_zero_grad(Context& context);
  virtual void on_before_backward(Context& context, const Loss& loss);
  /// Gradients are scaled here, and altering them ends the run.
  virtual void on_after_backward(Context& context);
  /// The place to read, change and clip gradients. It is not called when they are not finite.
  virtual void on_before_optimizer_step(Context& context, Gradients& gradients);
  /// Called for every step of every optimizer, skipped or not. After a skipped one, `grad()` is
  /// true, and may be read.
  virtual void on_after_optimizer_step(Context& context, const StepOutcome& outcome);
  virtual void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                                  int64_t index);
  virtual void on_train_epoch_end(Context& context);
  virtual void on_train_end(Context& context);
  virtual void on_fit_end(Context& context);

  virtual void on_validation_start(Context& context);
  virtual void on_validation_epoch_start(Context& context);
  virtual void on_validation_batch_start(Context& context, const Batch& batch, int64_t index);
  virtual void on_validation_batch_end(Context& context, const Batch& batch, int64_t index);
  virtual void on_validation_epoch_end(Context& context);
  virtual void on_validation_end(Context& context);

  virtual void on_test_start(Context& context);
  virtual void on_test_epoch_start(Context& context);
  virtual void on_test_batch_start(Context& context, const Batch& batch, int64_t index);
  virtual void on_test_batch_end(Context& context, const Batch& batch, int64_t index);
  virtual void on_test_epoch_end(Context& context);
  virtual void on_test_end(Context& context);

  virtual void on_predict_start(Context& context);
  virtual void on_predict_epoch_start(Context& context);
  virtual void on_predict_batch_start(Context& context, const Batch& batch, int64_t index);
  virtual void on_predict_batch_end(Context& context, const Batch& prediction, const Batch& batch,
                                    int64_t index);
  virtual void on_predict_epoch_end(Context& context);
  virtual void on_predict_end(Context& context);
};

}  // namespace fulmen
