#pragma once

#include <fulmen/plugins/step/plugin_connector.h>
#include <fulmen/plugins/step/strategy_connector.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>
#include <fulmen/trainer/checkpoint/user_state.h>
#include <fulmen/trainer/settings.h>

namespace fulmen::detail {

/// Gathers what a checkpoint holds, from its owners and from the other ranks.
class StateCollector {
 public:
  /// What a checkpoint says of the run that wrote it.
  struct Origin {
    std::string config;
    Settings settings;
    std::filesystem::path root;
  };

  StateCollector(const UserState& users, const PluginConnector& precision,
                 const StrategyConnector& strategy, OrderGuard& guard, const FrozenWeights& frozen,
                 Group& group, Origin origin)
      : users_(users),
        precision_(precision),
        strategy_(strategy),
        guard_(guard),
        frozen_(frozen),
        group_(group),
        origin_(std::move(origin)) {}

  /// The fit's own part, while there is a fit. Null ends that.
  void set_fit(const Stateful* fit) { fit_ = fit; }
  bool has_fit() const { return fit_ != nullptr; }

  /// The weights, and what they were trained with. This rank can do it alone.
  State weights_of_this_rank() const {
    return weights(/*from_all_ranks=*/false, /*for_resuming=*/false);
  }
  // All ranks must call these two, and only rank 0's result is whole.
  State for_evaluation() const;
  State everything() const;
  /// Whether the entry belongs to a callback that saves.
  bool is_a_savers(const std::string& name) const;

 private:
  State weights(bool from_all_ranks, bool for_resuming) const;
  /// The entries of this rank's state that may differ from another's.
  State share_of_rank(const State& all) const;

  const UserState& users_;
  const PluginConnector& precision_;
  const StrategyConnector& strategy_;
  OrderGuard& guard_;
  const FrozenWeights& frozen_;
  Group& group_;
  Origin origin_;
  const Stateful* fit_ = nullptr;
};

/// As `Context::weights`. Without `from_all_ranks`, other ranks' masters are rounded to 16 bits.
State precise_weights(const torch::nn::Module& module, const StrategyConnector& strategy,
                      bool from_all_ranks);

}  // namespace fulmen::detail
