#pragma once

#include <fulmen/backend/device/transfer.h>
#include <fulmen/trainer/callback.h>

#include <atomic>

namespace fulmen {

struct GradientMonitorOptions {
  std::optional<int64_t> log_every_n_steps;
  bool histograms = false;

  void describe(Schema& schema);
};

/// Logs how each layer's gradients sit in float16's range at the present loss scale, as
/// "gradients/LAYER/norm", "underflow", "zeros" and "headroom". For a step that is not finite, it
/// logs "overflowed_first" for the layer that the backward pass reached first. `fulmen report`
/// shows them. List it before any callback that clips.
class GradientMonitor : public Callback {
 public:
  using Options = GradientMonitorOptions;
  explicit GradientMonitor(const Options& options = {});

  bool runs_ahead() const override { return true; }
  void on_fit_start(Context& context) override;
  void on_train_start(Context& context) override;
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_before_optimizer_step(Context& context, Gradients& gradients) override;
  void on_after_optimizer_step(Context& context, const StepOutcome& outcome) override;
  void teardown(Context& context, Stage stage) override;

 private:
  struct Watched {
    std::string name;
    at::Tensor parameter;
    std::optional<unsigned> hook;
    /// The value of `arrivals_` when the backward pass last reached this parameter.
    int64_t arrival = 0;
  };

  /// A step's parameters, in the order in which the backward pass reached them.
  struct Suspects {
    int64_t step;
    std::vector<const Watched*> parameters;
    detail::Readback norms;
  };

  Suspects present_suspects() const;

  Options options_;
  std::vector<Watched> watched_;
  std::atomic<int64_t> arrivals_ = 0;
  int64_t step_ = 0;
  /// By optimizer. A GPU's gradients are gone by the time that the outcome is known.
  std::map<size_t, Suspects> unjudged_;
  int64_t last_overflow_ = -1;
  std::map<std::string, int64_t> overflows_;
};

}  // namespace fulmen
