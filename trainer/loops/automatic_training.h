#pragma once

#include <fulmen/trainer/hooks/module_runner.h>
#include <fulmen/trainer/loops/batch_training.h>
#include <fulmen/trainer/loops/step_hooks.h>

namespace fulmen::detail {

/// Automatic optimization: `training_step` and a backward pass for each batch, and one step of all
/// optimizers at the end of a window.
class AutomaticTraining final : public BatchTraining {
 public:
  /// `may_replay` keeps a window's batches, for an optimizer with a closure.
  AutomaticTraining(ModuleRunner& runner, Window& window, Step& step, OrderGuard& guard,
                    StepHooks& hooks, Step::Request request, bool may_replay);

  Loss run_batch(const BatchItem& item, const Place& place) override;
  bool step() override;
  void end_step(int64_t number) override;
  bool has_gradients() const override { return window_.is_open(); }
  bool is_inside_window() const override { return window_.is_open(); }

  /// The batches that are kept.
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  struct Part {
    int64_t index;
    Batch batch;
    /// 0 for a dummy batch.
    double share;
  };

  Loss forward_and_backward(const Part& part, bool ends_window);
  void open_window();
  void refuse_plain_backward(std::string_view suspect = "");

  ModuleRunner& runner_;
  Window& window_;
  Step& step_;
  OrderGuard& guard_;
  StepHooks& hooks_;
  Step::Request request_;
  bool may_replay_;
  std::vector<Part> kept_;
};

}  // namespace fulmen::detail
