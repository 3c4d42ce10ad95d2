#pragma once

#include <fulmen/optim/lr_scheduler.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>

namespace fulmen {

namespace detail {
class Optimization;
}

/// When a schedule advances: after each epoch, or after each applied step.
enum class Interval : uint8_t { epoch, step };

/// What `configure_optimizers` returns. It takes the optimizer away from the module, so that the
/// precision plugin alone can step it.
///
///     return std::make_unique<AdamW>(parameters());
///     return {std::make_unique<AdamW>(parameters()), schedule, Interval::step};
class Optimizers {
 public:
  template <std::derived_from<torch::optim::Optimizer> Optimizer>
  // NOLINTNEXTLINE(google-explicit-constructor): see the first line above.
  Optimizers(std::unique_ptr<Optimizer> optimizer,
             std::shared_ptr<LrScheduler> lr_scheduler = nullptr,
             Interval interval = Interval::epoch)
      : optimizer_(std::move(optimizer)),
        lr_scheduler_(std::move(lr_scheduler)),
        interval_(interval) {}

 private:
  friend class detail::Optimization;

  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::shared_ptr<LrScheduler> lr_scheduler_;
  Interval interval_;
};

}  // namespace fulmen
