#pragma once

#include <fulmen/plugins/step/scaled_pass.h>
#include <fulmen/plugins/step/scaling.h>

namespace torch::autograd {
struct Node;
}

namespace fulmen::detail {

/// While it lives, the loss scale cannot change what the user's code in a backward pass does: hooks
/// get true gradients, and custom functions are checked to be linear. A graph without such code is
/// only walked.
class BackwardGuard {
 public:
  struct Options {
    /// Counts the passes of a run.
    int64_t pass_number = 0;
    /// The parameters' post-accumulate hooks are a strategy's, which works on scaled gradients.
    bool strategy_has_hooks = false;
  };

  /// The loss must outlive this.
  BackwardGuard(const at::Tensor& loss, const Scaling& scaling,
                const std::vector<NamedParameter>& parameters, DeviceChecks& checks,
                const Options& options);
  BackwardGuard(const BackwardGuard&) = delete;
  BackwardGuard& operator=(const BackwardGuard&) = delete;
  ~BackwardGuard();

 private:
  void guard_parameter(const at::Tensor& parameter, bool strategy_has_hooks);
  void guard_node(torch::autograd::Node& node);

  ScaledPass pass_;
  // Those whose hooks are to be put back.
  std::vector<at::Tensor> leaves_;
  std::vector<torch::autograd::Node*> nodes_;
};

/// For the pass after a skipped step. The hook that would have cleared the gradients of tensors
/// that are no parameters has not been called, and an overflow would stay in them for good.
void drop_overflows_of_other_leaves(const at::Tensor& loss);

/// Whether the loss comes from products that autocast would have run in 16 bits, and none was.
bool was_computed_without_autocast(const at::Tensor& loss);

}  // namespace fulmen::detail
