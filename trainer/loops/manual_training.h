#pragma once

#include <fulmen/precision/autocast.h>
#include <fulmen/trainer/hooks/module_runner.h>
#include <fulmen/trainer/loops/batch_training.h>
#include <fulmen/trainer/loops/step_hooks.h>
#include <fulmen/trainer/manual_module.h>

namespace fulmen::detail {

/// Manual optimization: `manual_step` makes the backward passes and the steps. A rank without
/// samples runs it on a dummy batch, whose gradients are ignored.
class ManualTraining final : public BatchTraining {
 public:
  ManualTraining(ModuleRunner& runner, Window& window, Step& step, OrderGuard& guard,
                 StepHooks& hooks, Step::Request request, bool is_job);

  Loss run_batch(const BatchItem& item, const Place& place) override;
  bool step() override { return step_.has_stepped(); }
  void end_step(int64_t number) override;
  bool has_gradients() const override { return window_.is_open(); }
  bool is_inside_window() const override { return false; }

 private:
  friend class fulmen::ManualOptimization;

  /// At the start of each call that `manual_step` makes. Hooks run without autocast.
  ForwardScope leave_forward_pass();
  void refuse_plain_backward(std::string_view suspect = "");

  ModuleRunner& runner_;
  Window& window_;
  Step& step_;
  OrderGuard& guard_;
  StepHooks& hooks_;
  Step::Request request_;
  bool is_job_;
  double share_ = 1;
  /// The batch's last, for the progress bar.
  Loss last_loss_;
};

}  // namespace fulmen::detail
