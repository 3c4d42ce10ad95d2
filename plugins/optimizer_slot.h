#pragma once

#include <fulmen/plugins/step_outcome.h>
#include <fulmen/plugins/trained_parameters.h>
#include <fulmen/precision/master_weights.h>
#include <fulmen/precision/seal.h>

namespace fulmen::detail {

/// One optimizer's part in the step: its tensors, and where their gradients stand.
struct OptimizerSlot : Stateful {
  enum class Phase : uint8_t { empty, scaled, unscaled };

  OptimizerSlot(const torch::nn::Module& model, torch::optim::Optimizer& owner, size_t number);

  void drop_gradients();
  /// Stage 4. From here until `close`, 16-bit tensors show their masters.
  void unscale(const MasterWeights& masters, double factor, double loss_scale);
  void close();
  /// Counts the outcome, and reports a skip.
  void record(int64_t global_step);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

  torch::optim::Optimizer* optimizer;
  size_t index;
  /// Its step may evaluate the loss again, as LBFGS does.
  bool may_use_closure;
  std::vector<NamedParameter> parameters;

  Phase phase = Phase::empty;
  std::optional<Seal> seal;
  std::optional<Float32View> view;
  StepOutcome outcome;

  int64_t applied_steps = 0;
  int64_t skipped_steps = 0;
  int64_t consecutive_skips = 0;
};

}  // namespace fulmen::detail
