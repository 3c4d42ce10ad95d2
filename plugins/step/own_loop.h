#pragma once

#include <fulmen/plugins/step/step.h>

namespace fulmen::detail {

/// Takes a user's own loop through the Step, and checks before each call that the loop has not gone
/// around it. NativeAmp's functions of the same names say what these do.
class OwnLoop {
 public:
  OwnLoop(PrecisionPlugin& plugin, torch::nn::Module& model, torch::optim::Optimizer& optimizer);
  OwnLoop(const OwnLoop&) = delete;
  OwnLoop& operator=(const OwnLoop&) = delete;
  ~OwnLoop() { model_.clear_optimizers(); }

  ForwardScope enter_forward();
  void backward(const at::Tensor& loss, double weight, const BackwardOptions& options);
  /// `call` is for a message.
  void with_true_gradients(std::string_view call, const std::function<void(Gradients&)>& use);
  StepOutcome step(const std::function<void(Gradients&)>& before_step);
  void set_fast_kernels(bool on) { wants_fast_kernels_ = on; }

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  void convert_once();
  void check_order(std::string_view call);
  void refuse_stray_step(std::string_view call) const;
  void refuse_plain_steps();
  void find_added_parameters();
  void release_optimizer() const;

  PrecisionPlugin& plugin_;
  ErrorContext errors_{Group::alone()};
  ManagedModel model_;
  OrderGuard guard_{model_, errors_};
  PluginConnector precision_{plugin_, model_, guard_, errors_};
  StrategyConnector strategy_{nullptr, Group::alone(), model_, guard_};
  Backlog backlog_{/*runs_ahead=*/false};
  Window window_{model_, precision_, strategy_, guard_};
  Step step_{window_, model_, precision_, strategy_, guard_, backlog_};

  bool wants_fast_kernels_ = true;
  bool has_converted_ = false;
  /// Since the last step, and with gradients on.
  bool has_run_forward_ = false;
  bool has_run_backward_ = false;
  /// At the latest such forward pass, until `backward` is first called.
  std::vector<double> weight_norms_;
  uint64_t plain_gradients_ = 0;
};

}  // namespace fulmen::detail
