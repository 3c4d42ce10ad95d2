#pragma once

#include <fulmen/core/state.h>
#include <fulmen/distributed/gradient_weight.h>
#include <fulmen/precision/gradients.h>

namespace fulmen::detail {

/// Makes a window's gradient the weighted mean of its batches' gradients. A window is the batches
/// that make one step.
///
/// The total weight is known only at the end, but a raw weight (thousands of tokens) times the
/// loss scale would overflow float16. So each loss is weighted against an estimate of the total,
/// and the unscale corrects for the difference.
class Accumulator {
 public:
  /// Counts a batch in, and returns what to multiply its loss by, besides the scale. `share` is the
  /// part of the window, over all ranks, that the batch is expected to be; it only steers the
  /// estimate.
  double add(double weight, double share, const std::vector<NamedParameter>& parameters);

  /// Ranks whose backward passes feed one another must weigh their losses against one estimate.
  /// Each proposes one, and all take the highest before `add`.
  double estimate_for(double weight, double share) const {
    return weight > estimate_ ? weight / share : estimate_;
  }
  void raise_estimate(double estimate, const std::vector<NamedParameter>& parameters);

  LossTotals totals() const { return {total_weight_, weighted_loss_}; }
  /// Takes on the totals of all ranks. Returns what this rank's gradients count for in their sum.
  double join(const LossTotals& all);

  /// Only an optimizer with a closure needs the loss itself.
  void add_loss(double loss, double weight) { weighted_loss_ += loss * weight; }
  double mean_loss() const { return weighted_loss_ / total_weight_; }

  bool has_gradients() const { return total_weight_ > 0; }
  /// Turns the accumulated gradients into true ones. Nothing if no batch had a weight.
  std::optional<double> unscale_factor(double scale) const {
    return has_gradients() ? std::optional(estimate_ / total_weight_ / scale) : std::nullopt;
  }

  /// Holds the gradients too, so that a checkpoint in the middle of a window loses nothing.
  State save(double scale, const std::vector<NamedParameter>& parameters) const;
  /// The parts `also.0`, `also.1`, ... are those of further ranks, and are added in.
  void load(const State& state, double scale, const std::vector<NamedParameter>& parameters);

 private:
  void absorb(const State& state, double scale, const std::vector<NamedParameter>& parameters);

  double estimate_ = 0;
  double total_weight_ = 0;
  double weighted_loss_ = 0;
};

}  // namespace fulmen::detail
