#pragma once

#include <fulmen/plugins/step_outcome.h>
#include <fulmen/plugins/trained_parameters.h>
#include <fulmen/plugins/window.h>
#include <fulmen/precision/buffer_snapshot.h>
#include <fulmen/precision/grad_scaler.h>
#include <fulmen/precision/seal.h>

#include <functional>
#include <memory>

namespace fulmen::detail {

/// The part of every precision plugin that no subclass can change: backward, one unscale, the
/// clip, one step, the scale update. A call out of that order throws.
class Stepper : public Stateful {
 public:
  using Hook = std::function<void(Gradients&)>;

  Stepper(const ScalerSettings& scaler, int64_t max_consecutive_skips);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  /// Starts afresh on this optimizer. Both must outlive the attachment; `model` may be null.
  void attach(const torch::nn::Module* model, torch::optim::Optimizer& optimizer);
  void detach();

  /// Call before each training forward pass.
  void before_forward();
  /// Drops the last window's gradients, unless a window is open already.
  void open_window();
  /// Stage 2. An undefined loss or a weight of 0 passes the batch over. See Window for `share`.
  void backward(const at::Tensor& loss, double weight, double share);
  /// Stage 4 if it is still due, then `hook` as a part of stage 5 if the step may yet be applied.
  void with_gradients(std::string_view call, const Hook& hook);
  /// Stages 4 to 7.
  StepOutcome step(const Hook& before_step);
  /// Throws once too many steps in a row have been skipped.
  void check_progress() const;

  bool window_is_open() const { return phase_ != Phase::idle; }
  /// While true, nothing but `backward` may change the gradients.
  bool holds_scaled_gradients() const;
  /// Seals the gradients again, to another depth. `backward` seals them as `sampled`.
  void seal(Seal::Depth depth);
  /// A parameter whose scaled gradient was altered since the seal, or null.
  const std::string* altered_gradient() const;

  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  double loss_scale() const { return scaler_.scale(); }
  int64_t applied_steps() const { return applied_steps_; }
  int64_t skipped_steps() const { return skipped_steps_; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  enum class Phase : uint8_t { idle, accumulating, unscaled, in_hook };

  void require(std::string_view call, std::initializer_list<Phase> allowed) const;
  void unscale();
  void record_outcome();

  GradScaler scaler_;
  int64_t max_consecutive_skips_;
  const torch::nn::Module* model_ = nullptr;
  torch::optim::Optimizer* optimizer_ = nullptr;
  std::vector<NamedParameter> parameters_;

  Phase phase_ = Phase::idle;
  Window window_;
  std::optional<Seal> seal_;
  BufferSnapshot buffers_;
  bool buffers_taken_ = false;
  StepOutcome outcome_;

  int64_t applied_steps_ = 0;
  int64_t skipped_steps_ = 0;
  int64_t consecutive_skips_ = 0;
};

}  // namespace fulmen::detail
