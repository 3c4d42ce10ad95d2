#pragma once

#include <fulmen/plugins/step/accumulator.h>
#include <fulmen/plugins/step/device_checks.h>
#include <fulmen/plugins/step/managed_model.h>
#include <fulmen/plugins/step/order_guard.h>
#include <fulmen/plugins/step/sum_check.h>

namespace fulmen::detail {

/// Calls a Strategy for the step, and holds it to its contract. On one rank it does nothing.
class StrategyConnector {
 public:
  StrategyConnector(std::shared_ptr<Strategy> strategy, Group& group, ManagedModel& model,
                    OrderGuard& guard)
      : strategy_(std::move(strategy)), group_(group), model_(model), guard_(guard) {}

  /// Gives every rank the same parameters and buffers.
  void setup();
  void sync_buffers();
  /// Shares the optimizers' work out among the ranks, if the strategy does that.
  void shard();
  /// Gives every rank whole masters again, once the last step is done. All ranks must call it.
  void unshard();
  void teardown();
  Group& group() const { return group_; }
  const Sharding& sharding() const { return sharding_; }

  /// Runs the window's last backward pass, during which gradients may leave already.
  void overlap(Accumulator& accumulator, bool is_scaled, const std::function<void()>& backward);
  /// Gives all ranks' accumulators one estimate. Returns whether any rank's batch has a weight.
  bool agree_on_estimate(Accumulator& accumulator, double weight, double share);
  /// Sums the gradients over the ranks, weighted as the accumulator says. Null weighs each as 1.
  void reduce_gradients(const std::vector<NamedParameter>& parameters, Accumulator* accumulator,
                        bool is_scaled);
  /// Whether the strategy follows the backward pass by post-accumulate hooks of its own.
  bool has_hooks() const { return has_hooks_; }
  /// If one rank's hook has vetoed the step, all skip it.
  void after_hook(Update& update);
  /// Gives every rank the rows that the others have stepped.
  void after_step(Updates updates);

  /// The tensors, with their masters in place of those that have one. With `from_all_ranks` it is a
  /// collective, and without, the rows of other ranks' masters are rounded to 16 bits.
  std::vector<at::Tensor> precise(const std::vector<at::Tensor>& tensors,
                                  bool from_all_ranks) const;

 private:
  void weigh(Accumulator* accumulator);
  void run_noting_hooks(std::string_view function, const std::function<void()>& code);
  void start_sum_check(const std::vector<NamedParameter>& parameters);
  void sum(const std::vector<NamedParameter>& parameters, const std::vector<at::Tensor>& in_order);
  void check_shards(const NamedParameter& parameter, const std::vector<Shard>& shards,
                    bool may_split) const;
  void require_same(std::string_view function, std::string_view what, const std::string& own) const;
  [[noreturn]] void refuse(std::string_view function, const std::string& problem) const;

  std::shared_ptr<Strategy> strategy_;
  Group& group_;
  ManagedModel& model_;
  OrderGuard& guard_;
  Sharding sharding_{group_};
  /// From the start of a reduction to its end.
  std::optional<GradientWeight> weight_;
  std::optional<SumCheck> sum_check_;
  bool has_hooks_ = false;
  uint64_t reductions_ = 0;
  bool masters_are_whole_ = false;
};

}  // namespace fulmen::detail
