#pragma once

#include <fulmen/distributed/gradient_weight.h>

namespace fulmen {

/// The rows `begin` to `end - 1` of a parameter, and the rank that steps them. Rows are counted
/// along the first dimension, and a parameter without dimensions has one.
struct Shard {
  int64_t rank = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

/// How the ranks of a job keep one model. The step calls these functions in a fixed order, and on
/// every rank alike. A run on one rank calls none of them.
class Strategy {
 public:
  virtual ~Strategy() = default;

  /// Called at the start of a run, with the parameters and buffers. By default, all take rank 0's.
  virtual void setup(ProcessGroup& group, const std::vector<at::Tensor>& tensors) {
    group.broadcast(tensors, 0).wait();
  }
  /// Whether every rank takes the buffers of rank 0 after each step.
  virtual bool syncs_buffers() const { return true; }

  /// Replaces each parameter's gradient by the sum, over all ranks, of `weight.factor()` times that
  /// gradient. All ranks must end with the same values. A gradient may be undefined on some ranks,
  /// and may be scaled, so do not clip here.
  virtual void reduce_gradients(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                                GradientWeight& weight) = 0;

  /// To start on that work early. If a rank knows that a backward pass is the last before the step,
  /// it calls these around it, with the arguments that `reduce_gradients` is going to get. Other
  /// ranks may not, so the order of collectives must not depend on them.
  virtual void pre_backward(ProcessGroup& /*group*/, const std::vector<at::Tensor>& /*parameters*/,
                            GradientWeight& /*weight*/) {}
  virtual void post_backward() {}

  /// Says which rank steps which rows of each of an optimizer's parameters. Only that rank keeps
  /// their optimizer state and master weights. A parameter's shards must cover its rows in order,
  /// with one shard at most for a rank, and be a single one unless `may_split` says so. Without
  /// shards, which is the default, every rank steps everything.
  virtual std::vector<std::vector<Shard>> shard(const ProcessGroup& /*group*/,
                                                const std::vector<at::Tensor>& /*parameters*/,
                                                const std::vector<bool>& /*may_split*/) {
    return {};
  }

  /// Called when the optimizers go, also after a failure. Make no collective call here.
  virtual void teardown() {}
};

}  // namespace fulmen
