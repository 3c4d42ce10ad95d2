#pragma once

#include <fulmen/optim/lr_scheduler.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>

namespace fulmen {

namespace detail {
class Optimization;
}

/// An optimizer, with what goes with it.
struct OptimizerConfig {
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::shared_ptr<LrScheduler> lr_scheduler;
  /// By default, the schedule's own.
  std::optional<Interval> interval;
  /// In place of the trainer's, for this optimizer alone. 0 for no clip.
  std::optional<double> gradient_clip_val;
};

/// What `configure_optimizers` returns. It takes the optimizers away from the module, so that the
/// precision plugin alone can step them.
///
///     return std::make_unique<AdamW>(parameters());
///     return {std::make_unique<AdamW>(parameters()), schedule, Interval::step};
///     return Optimizers()
///         .add({.optimizer = std::move(first)})
///         .add({.optimizer = std::move(second), .lr_scheduler = schedule});
class Optimizers {
 public:
  Optimizers() = default;

  template <std::derived_from<torch::optim::Optimizer> Optimizer>
  // NOLINTNEXTLINE(google-explicit-constructor): see the first line above.
  Optimizers(std::unique_ptr<Optimizer> optimizer,
             std::shared_ptr<LrScheduler> lr_scheduler = nullptr,
             std::optional<Interval> interval = {}) {
    add({std::move(optimizer), std::move(lr_scheduler), interval});
  }

  /// Optimizers are numbered from 0, in the order added.
  Optimizers& add(OptimizerConfig config) & {
    configs_.push_back(std::move(config));
    return *this;
  }
  Optimizers&& add(OptimizerConfig config) && { return std::move(add(std::move(config))); }

 private:
  friend class detail::Optimization;

  std::vector<OptimizerConfig> configs_;
};

}  // namespace fulmen
