#pragma once

#include <fulmen/backend/forward_scope.h>
#include <fulmen/trainer/hooks.h>

namespace fulmen {

/// Behaviour that is added to a run from outside the module.
class Callback : public Hooks {
 public:
  enum class Role : uint8_t {
    general,
    /// Takes the place of the default progress bar.
    progress_bar,
    /// Takes the place of the default model summary.
    model_summary,
    /// Acts on an epoch's metrics, so its `on_train_epoch_end` follows the module's.
    monitor,
    /// Follows the other callbacks and the module in every hook, so that it saves their newest
    /// state.
    checkpoint,
  };

  virtual Role role() const { return Role::general; }

  /// Weights for checkpoints to offer in place of the module's, such as an average. The module's
  /// own are then kept for resuming only. Text in it is stored beside the weights.
  virtual State weights_to_save() const { return {}; }

  /// Called before each forward pass, after the precision plugin's function of this name, and again
  /// when a part of that pass is recomputed.
  virtual void enter_forward(ForwardScope& scope);

  /// Follows everyone's `on_validation_epoch_end` or `on_test_epoch_end`. A callback that has put
  /// other weights into the module takes them out here, once nothing more can measure them.
  virtual void after_evaluation(Context& context);

  virtual void on_sanity_check_start(Context& context);
  virtual void on_sanity_check_end(Context& context);
};

}  // namespace fulmen
