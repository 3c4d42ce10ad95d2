#pragma once

#include <fulmen/plugins/step/window.h>

namespace fulmen::detail {

/// Tries the backward pass of `factor` times the loss at ever lower scales, as skipped steps would,
/// until no rank's gradients overflow. If no scale will do, the scale stays as it was.
void search_loss_scale(const at::Tensor& loss, double factor, Window& window, Scaling& scaling,
                       Group& group);

/// The gradients that a loss's backward pass is about to add to.
class GradientsBefore {
 public:
  explicit GradientsBefore(const at::Tensor& loss);

  bool have_overflowed() const;
  void restore() const;

 private:
  /// Each leaf, with a copy of its gradient if it has one.
  std::vector<std::pair<at::Tensor, at::Tensor>> leaves_;
};

}  // namespace fulmen::detail
