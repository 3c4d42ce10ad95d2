#pragma once

#include <fulmen/distributed/process_group.h>

namespace fulmen::detail {

/// Tells whether a strategy has left the weighted sum of the ranks' gradients, without sending them
/// again: along the direction of a right sum, the ranks' parts add up to its length.
class SumCheck {
 public:
  /// Takes a sample of this rank's own gradients.
  explicit SumCheck(std::vector<at::Tensor> parameters);

  /// A flag on the gradients' device, once the strategy is done. All ranks must call it. It is not
  /// set if one of them `abstains`, since its sample may have been summed already.
  at::Tensor differs(ProcessGroup& group, double own_factor, bool abstains) const;

 private:
  at::Tensor sample() const;

  std::vector<at::Tensor> parameters_;
  at::Tensor own_;
};

}  // namespace fulmen::detail
