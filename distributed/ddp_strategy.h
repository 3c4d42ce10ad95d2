#pragma once

#include <fulmen/distributed/strategy.h>
#include <fulmen/distributed/strategy_options.h>

namespace fulmen {

namespace detail {
class Reduction;
}

/// Every rank holds and steps the whole model. Gradients are summed in buckets, while the backward
/// pass goes on.
class DDPStrategy : public Strategy {
 public:
  using Options = StrategyOptions;
  explicit DDPStrategy(Options options = {});
  ~DDPStrategy() override;

  bool syncs_buffers() const override { return options_.broadcast_buffers; }
  void pre_backward(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                    GradientWeight& weight) override;
  void post_backward() override;
  void reduce_gradients(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                        GradientWeight& weight) override;
  void teardown() override;

 private:
  Options options_;
  std::unique_ptr<detail::Reduction> reduction_;
};

/// The same, but each rank keeps the optimizer's state and the master weights for only its part of
/// the model, and steps only that part. This is stage 1 of ZeRO.
class ZeroStrategy : public DDPStrategy {
 public:
  using DDPStrategy::DDPStrategy;

  std::vector<std::vector<Shard>> shard(const ProcessGroup& group,
                                        const std::vector<at::Tensor>& parameters,
                                        const std::vector<bool>& may_split) override;
};

}  // namespace fulmen
