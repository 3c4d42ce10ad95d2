#pragma once

#include <fulmen/trainer/callback.h>

#include <functional>

// The hooks that a LambdaCallback takes, in the order of its options: name, parameters, arguments.
// clang-format off
#define FULMEN_LAMBDA_HOOKS(HOOK)                                                                  \
  HOOK(setup, (Context& context, Stage stage), (context, stage))                                   \
  HOOK(teardown, (Context& context, Stage stage), (context, stage))                                \
  HOOK(on_exception, (Context& context, const std::exception& error), (context, error))            \
  HOOK(on_fit_start, (Context& context), (context))                                                \
  HOOK(on_train_start, (Context& context), (context))                                              \
  HOOK(on_train_epoch_start, (Context& context), (context))                                        \
  HOOK(on_train_batch_start, (Context& context, const Batch& batch, int64_t index),                \
       (context, batch, index))                                                                    \
  HOOK(on_before_zero_grad, (Context& context), (context))                                         \
  HOOK(on_before_backward, (Context& context, const Loss& loss), (context, loss))                  \
  HOOK(on_after_backward, (Context& context), (context))                                           \
  HOOK(on_before_optimizer_step, (Context& context, Gradients& gradients), (context, gradients))   \
  HOOK(on_after_optimizer_step, (Context& context, const StepOutcome& outcome),                    \
       (context, outcome))                                                                         \
  HOOK(on_train_batch_end,                                                                         \
       (Context& context, const Loss& loss, const Batch& batch, int64_t index),                    \
       (context, loss, batch, index))                                                              \
  HOOK(on_train_epoch_end, (Context& context), (context))                                          \
  HOOK(on_train_end, (Context& context), (context))                                                \
  HOOK(on_fit_end, (Context& context), (context))                                                  \
  HOOK(on_validation_start, (Context& context), (context))                                         \
  HOOK(on_validation_epoch_start, (Context& context), (context))                                   \
  HOOK(on_validation_batch_start, (Context& context, const Batch& batch, int64_t index),           \
       (context, batch, index))                                                                    \
  HOOK(on_validation_batch_end, (Context& context, const Batch& batch, int64_t index),             \
       (context, batch, index))                                                                    \
  HOOK(on_validation_epoch_end, (Context& context), (context))                                     \
  HOOK(on_validation_end, (Context& context), (context))                                           \
  HOOK(on_test_start, (Context& context), (context))                                               \
  HOOK(on_test_epoch_start, (Context& context), (context))                                         \
  HOOK(on_test_batch_start, (Context& context, const Batch& batch, int64_t index),                 \
       (context, batch, index))                                                                    \
  HOOK(on_test_batch_end, (Context& context, const Batch& batch, int64_t index),                   \
       (context, batch, index))                                                                    \
  HOOK(on_test_epoch_end, (Context& context), (context))                                           \
  HOOK(on_test_end, (Context& context), (context))                                                 \
  HOOK(on_predict_start, (Context& context), (context))                                            \
  HOOK(on_predict_epoch_start, (Context& context), (context))                                      \
  HOOK(on_predict_batch_start, (Context& context, const Batch& batch, int64_t index),              \
       (context, batch, index))                                                                    \
  HOOK(on_predict_batch_end,                                                                       \
       (Context& context, const Batch& prediction, const Batch& batch, int64_t index),             \
       (context, prediction, batch, index))                                                        \
  HOOK(on_predict_epoch_end, (Context& context), (context))                                        \
  HOOK(on_predict_end, (Context& context), (context))                                              \
  HOOK(on_sanity_check_start, (Context& context), (context))                                       \
  HOOK(on_sanity_check_end, (Context& context), (context))
// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses): the macros' arguments are names and parameter lists.
namespace fulmen {

/// Has a `std::function` for each `on_` hook, `setup` and `teardown`, with its name and parameters.
struct LambdaCallbackOptions {
#define FULMEN_FUNCTION(name, parameters, arguments) std::function<void parameters> name;
  FULMEN_LAMBDA_HOOKS(FULMEN_FUNCTION)
#undef FULMEN_FUNCTION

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

#define FULMEN_OVERRIDE(name, parameters, arguments) \
  void name parameters override {                    \
    if (options_.name) options_.name arguments;      \
  }
  FULMEN_LAMBDA_HOOKS(FULMEN_OVERRIDE)
#undef FULMEN_OVERRIDE

 private:
  Options options_;
};

}  // namespace fulmen
// NOLINTEND(bugprone-macro-parentheses)
