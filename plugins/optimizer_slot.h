#pragma once

#include <fulmen/device/transfer.h>
#include <fulmen/optim/device_step.h>
#include <fulmen/optim/step_guard.h>
#include <fulmen/plugins/step_outcome.h>
#include <fulmen/plugins/trained_parameters.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/master_weights.h>
#include <fulmen/precision/seal.h>

namespace fulmen::detail {

class BuiltinOptimizer;

/// The clip that ends stage 5, unless a hook does the clipping.
struct Clip {
  /// 0 for none.
  double threshold = 0;
  bool by_value = false;
};

/// One optimizer's part in the step: its tensors, and where their gradients stand.
struct OptimizerSlot : Stateful {
  enum class Phase : uint8_t { empty, scaled, unscaled };

  OptimizerSlot(const torch::nn::Module& model, torch::optim::Optimizer& owner, size_t number,
                bool in_own_loop);

  void drop_gradients();
  /// Stage 4. If the gradients are to be `seen`, they are made true in memory, and until `close`
  /// 16-bit tensors show their masters. If not, all of that may be left to the update.
  void unscale(const MasterWeights& masters, double factor, double loss_scale, bool seen);
  /// Stage 4 and the clip on the device, which tells the host later. Needs device kernels.
  void unscale_on_device(const MasterWeights& masters, double factor, double loss_scale);
  /// Completes the outcome of such a step, if there was one. It waits for the device.
  void read_verdict();
  /// Works out what `clip` calls for, and leaves that `pending`.
  void plan_clip(bool gradients_may_have_changed);
  /// Does what is pending now.
  void treat_gradients(const MasterWeights& masters);
  bool can_leave_to_update(const MasterWeights& masters) const;
  void close();
  /// Counts the outcome, and reports a skip.
  void record(int64_t global_step);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

  torch::optim::Optimizer* optimizer;
  /// The same, if it is one of fulmen's.
  BuiltinOptimizer* builtin;
  size_t index;
  /// Its step may evaluate the loss again, as LBFGS does.
  bool may_use_closure;
  std::vector<NamedParameter> parameters;
  StepGuard guard;

  Clip clip;

  Phase phase = Phase::empty;
  GradientTreatment pending;
  std::optional<Seal> seal;
  /// Without it, the gradients are as backward left them, and only the update kernel can use them.
  std::optional<Float32View> view;
  /// From `unscale_on_device` to `read_verdict`.
  std::optional<Verdict> verdict;
  StepOutcome outcome;

  int64_t applied_steps = 0;
  int64_t skipped_steps = 0;
  int64_t consecutive_skips = 0;

 private:
  void show_masters(const MasterWeights& masters);
  void list_judged();
  void note_non_finite(size_t gradient);

  /// The parameters that had a gradient in stage 4.
  std::vector<size_t> judged_;
  Readback findings_;
};

}  // namespace fulmen::detail
