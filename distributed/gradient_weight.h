#pragma once

#include <fulmen/distributed/process_group.h>

#include <optional>

namespace fulmen {

namespace detail {
/// What one rank, or all together, have accumulated for a step.
struct LossTotals {
  double weight = 0;
  double weighted_loss = 0;
};
}  // namespace detail

/// What this rank's gradients count for in the sum over all ranks. That is not always one over
/// their number: ranks may hold batches of different weights, or none.
class GradientWeight {
 public:
  /// Internal. `weigh` is told the totals of all ranks, and returns the factor.
  GradientWeight(ProcessGroup& group, const detail::LossTotals& own,
                 std::function<double(const detail::LossTotals&)> weigh)
      : group_(&group), own_(own), weigh_(std::move(weigh)) {}

  /// What to multiply this rank's gradients by. The first call is a collective.
  double factor();

  /// A strategy that has an exchange of its own can save that collective: it sends this message
  /// along, and passes every rank's to `receive`.
  std::string message() const;
  void receive(const std::vector<std::string>& messages);

 private:
  ProcessGroup* group_;
  detail::LossTotals own_;
  std::function<double(const detail::LossTotals&)> weigh_;
  std::optional<double> factor_;
};

}  // namespace fulmen
