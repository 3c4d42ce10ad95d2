#pragma once

#include <fulmen/plugins/backward_options.h>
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

  /// Where the step runs.
  struct Setting {
    Group* group = &Group::alone();
    StrategyOptions strategy;
    Kernels kernels = Kernels::usual;
  };

  /// What a batch is to its window.
  struct Part {
    /// See Window.
    double share = 1;
    /// It is the last, and no hook will alter its gradients: they may go to the other ranks at
    /// once.
    bool may_be_sent = false;
    BackwardOptions graph;
  };

  explicit Stepper(const PrecisionSettings& settings);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  /// Claims and casts the model, and starts afresh. The model must outlive the attachment.
  void attach(const torch::nn::Module& model, const Setting& setting);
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
  /// Stage 2. An undefined loss or a weight of 0 passes the batch over.
  void backward(const at::Tensor& loss, double weight, const Part& part);
  /// Stage 4 if it is still due, then `hook` for each optimizer whose step may yet be applied.
  void with_gradients(std::string_view call, const Hook& hook);
  /// Stages 3 to 6, for every optimizer. With no hook, that is two passes over memory, and with
  /// device kernels it is only queued. The next backward pass may come before `take_outcomes`.
  void step(const Hook& before_step, const Replay& replay);
  bool step_is_queued() const { return slots_.front().verdict.has_value(); }
  /// Stage 7: updates the scale, once for all the steps of the window that has ended.
  std::vector<StepOutcome> take_outcomes();

  // Manual optimization. Gradients add up until their optimizer steps or drops them.
  /// `share` is this rank's part of the batch.
  void manual_backward(const at::Tensor& loss, std::optional<size_t> only_for, double share,
                       const BackwardOptions& options);
  void zero_grad(size_t optimizer);
  /// A skipped step leaves its true gradients to be looked at; the caller then drops them.
  StepOutcome manual_step(size_t optimizer, const Hook& before_step);
  /// Returns false, and does nothing, if no optimizer has stepped since the last call.
  bool end_window();

  /// Gives every rank the parameters and buffers of rank 0.
  void equalize_ranks();
  /// The buffers alone, if the strategy says so.
  void broadcast_buffers();

  /// Throws once too many steps in a row have been skipped.
  void check_progress() const;

  /// A sentence on the first weight that is not finite, or "".
  std::string non_finite_weight() const;

  bool window_is_open() const { return window_open_; }
  /// Seals scaled gradients as deeply as they need where a hook is about to look at them.
  void seal_for_hook();
  /// Seals them again as a backward pass does.
  void seal();
  /// An optimizer that has stepped outside `step` and `manual_step`, or null.
  const OptimizerSlot* stray_step() const;
  /// A parameter whose scaled gradient was altered since the seal, or null.
  const std::string* altered_gradient() const;

  const PrecisionSettings& settings() const { return settings_; }
  const MasterWeights& masters() const { return masters_; }
  /// Throws when there is no such optimizer.
  const OptimizerSlot& slot(size_t optimizer) const;
  /// Those of the optimizers and the rest of the model's, each once.
  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  /// Call `take_outcomes` first.
  double loss_scale() const { return scaler_.scale(); }
  /// Windows in which a step was skipped.
  int64_t skipped_windows() const { return skipped_windows_; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  using Phase = OptimizerSlot::Phase;

  void list_parameters();
  void refresh_parameters();
  void arm_guards();
  void refuse_unsupported_closure(const OptimizerSlot& slot) const;
  void refuse_inside_hook(std::string_view call) const;
  void run_backward(const at::Tensor& loss, double factor, const std::vector<at::Tensor>& only_for,
                    const BackwardOptions& options);
  void widen_gradients();
  void choose_scale_on_device();
  void seal_to(Seal::Depth depth);
  bool can_decide_on_device() const;
  void unscale_all(bool seen);
  void stage_five(OptimizerSlot& slot, const Hook& hook);
  void apply(OptimizerSlot& slot, const Hook& before_step, const Replay& replay);
  void evaluate_again(OptimizerSlot& slot, const Hook& before_step, const Replay& replay);

  // In stepper_ranks.cpp.
  void begin_reduction(const std::vector<NamedParameter>& parameters);
  /// Stage 3.
  void reduce(const std::vector<NamedParameter>& parameters);
  void agree_on_stage_five(OptimizerSlot& slot);

  PrecisionSettings settings_;
  Setting setting_;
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
  std::optional<Reduction> reduction_;
  std::vector<StepOutcome> outcomes_;
  bool ended_with_gradients_ = false;
  /// The scale, from a step that was only queued until its outcomes are taken.
  at::Tensor scale_on_device_;
  int64_t windows_ = 0;
  int64_t skipped_windows_ = 0;
};

}  // namespace fulmen::detail
