#pragma once

#include <fulmen/backend/forward_scope.h>
#include <fulmen/distributed/process_group.h>

namespace fulmen::detail {

/// Has batch norm take its statistics over the samples of all ranks, as `torch.nn.SyncBatchNorm`
/// does. It replaces the operator, so it reaches a layer of any class, and exported graphs.
///
/// All ranks must run the same layers, forward and backward.
class SyncBatchNorm {
 public:
  explicit SyncBatchNorm(ProcessGroup& ranks);

  /// Does nothing outside a training batch.
  void enter(ForwardScope& scope) const;

  ProcessGroup& group;
  /// Set during a training batch. False for a dummy batch, which must not count.
  std::optional<bool> has_samples;
};

}  // namespace fulmen::detail
