#pragma once

#include <cstdint>
#include <string>

namespace fulmen {

/// What became of one optimizer's step.
struct StepOutcome {
  enum class Kind : uint8_t { applied, non_finite, vetoed };

  Kind kind = Kind::applied;
  /// Which of the module's optimizers, from 0.
  size_t optimizer_index = 0;
  /// The 2-norm of the true gradients, before any hook or clip.
  double grad_norm = 0;
  /// The scale that the gradients were made with; 1 without a scaler.
  double loss_scale = 1;
  /// Why the step was skipped.
  std::string reason;

  bool applied() const { return kind == Kind::applied; }
};

}  // namespace fulmen
