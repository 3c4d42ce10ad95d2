#pragma once

#include <fulmen/plugins/claim.h>
#include <fulmen/plugins/optimizer_slot.h>
#include <fulmen/plugins/precision_policy.h>
#include <fulmen/plugins/window.h>
#include <fulmen/precision/snapshots.h>

#include <deque>
#include <functional>

namespace fulmen::detail {

/// The part of every precision plugin that no subclass can change: backward, one unscale, the
/// clip, one step, the scale update. A call out of that order throws.
class Stepper : public Stateful {
 public:
  using Hook = std::function<void(Gradients&)>;
  /// Runs the window's forward and backward passes again, for an optimizer with a closure.
  using Replay = std::function<void()>;

  enum class Mode : uint8_t {
    /// One backward pass feeds every optimizer, and all step at the window's end.
    automatic,
    /// The same, in a loop that cannot be replayed.
    own_loop,
    /// The module says which optimizer steps when.
    manual,
  };

  explicit Stepper(const PrecisionSettings& settings);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  /// Claims and casts the model, and starts afresh. The model must outlive the attachment.
  void attach(const torch::nn::Module& model);
  void set_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Mode mode);
  /// Has stage 5 end in this clip, which the update then applies on its way.
  void set_clip(size_t optimizer, const Clip& clip) { slots_.at(optimizer).clip = clip; }
  /// Lets go of the optimizers.
  void clear_optimizers();
  void detach();

  /// Call before each training forward pass.
  void before_forward();

  // Automatic optimization.
  /// Drops the last window's gradients, unless a window is open already.
  void open_window();
  /// Stage 2. An undefined loss or a weight of 0 passes the batch over. See Window for `share`.
  void backward(const at::Tensor& loss, double weight, double share);
  /// Stage 4 if it is still due, then `hook` for each optimizer whose step may yet be applied.
  void with_gradients(std::string_view call, const Hook& hook);
  /// Stages 4 to 7, for every optimizer. With no hook, that is two passes over memory.
  std::vector<StepOutcome> step(const Hook& before_step, const Replay& replay);

  // Manual optimization. Gradients add up until their optimizer steps or drops them.
  void manual_backward(const at::Tensor& loss, std::optional<size_t> only_for);
  void zero_grad(size_t optimizer);
  StepOutcome manual_step(size_t optimizer, const Hook& before_step);
  /// Updates the scale, once for all the steps since the last call. Returns their outcomes.
  std::vector<StepOutcome> end_window();

  /// Throws once too many steps in a row have been skipped.
  void check_progress() const;

  /// A sentence on the first weight that is not finite, or "".
  std::string non_finite_weight() const;

  bool window_is_open() const { return window_open_; }
  /// Seals scaled gradients again, to another depth. A backward pass seals them as `sampled`.
  void seal(Seal::Depth depth);
  /// A parameter whose scaled gradient was altered since the seal, or null.
  const std::string* altered_gradient() const;

  const PrecisionSettings& settings() const { return settings_; }
  const MasterWeights& masters() const { return masters_; }
  /// Throws when there is no such optimizer.
  const OptimizerSlot& slot(size_t optimizer) const;
  /// Those of the optimizers and the rest of the model's, each once.
  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  double loss_scale() const { return scaler_.scale(); }
  /// Windows in which a step was skipped.
  int64_t skipped_windows() const { return skipped_windows_; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  using Phase = OptimizerSlot::Phase;

  void list_parameters();
  void refresh_parameters();
  void refuse_unsupported_closure(const OptimizerSlot& slot) const;
  void refuse_inside_hook(std::string_view call) const;
  void run_backward(const at::Tensor& loss, double factor, const std::vector<at::Tensor>& only_for);
  void widen_gradients();
  void unscale_all(bool seen);
  void stage_five(OptimizerSlot& slot, const Hook& hook);
  void apply(OptimizerSlot& slot, const Hook& before_step, const Replay& replay);
  void evaluate_again(OptimizerSlot& slot, const Hook& before_step, const Replay& replay);

  PrecisionSettings settings_;
  GradScaler scaler_;
  MasterWeights masters_;
  Claim claim_;
  const torch::nn::Module* model_ = nullptr;
  Mode mode_ = Mode::automatic;
  // A deque, since a seal points into its slot.
  std::deque<OptimizerSlot> slots_;
  std::vector<NamedParameter> parameters_;
  /// The model's parameters that no optimizer trains.
  std::vector<NamedParameter> untrained_;
  bool warned_of_untrained_ = false;

  Window window_;
  bool window_open_ = false;
  bool in_hook_ = false;
  BufferSnapshot buffers_;
  bool buffers_taken_ = false;
  std::vector<StepOutcome> outcomes_;
  int64_t windows_ = 0;
  int64_t skipped_windows_ = 0;
};

}  // namespace fulmen::detail
