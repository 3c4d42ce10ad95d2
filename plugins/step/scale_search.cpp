#include <fulmen/plugins/step/scale_search.h>
#include <fulmen/precision/graph_nodes.h>

#include <cmath>

namespace fulmen::detail {

void search_loss_scale(const at::Tensor& loss, double factor, Window& window, Scaling& scaling,
                       Group& group) {
  // A scaler with hysteresis lets some overflows pass.
  constexpr int kMostUpdatesInVain = 16;
  const State start = scaling.state_dict();
  const double first_scale = scaling.scale();
  const bool has_gradients = loss.defined() && loss.numel() == 1 && loss.requires_grad();
  const auto overflows = [&] {
    return group.any("the first loss scale", has_gradients && window.would_overflow(loss, factor));
  };
  if (group.any("the first loss", has_gradients && !is_finite(loss))) return;
  while (overflows()) {
    const double scale = scaling.scale();
    for (int count = 0; count < kMostUpdatesInVain && scaling.scale() >= scale; ++count)
      scaling.update(/*overflowed=*/true, HUGE_VAL);
    if (scaling.scale() < scale) continue;
    scaling.load_state_dict(start);
    break;
  }
  if (scaling.scale() != first_scale && window.has_scaled_gradients())
    window.rescale(scaling.scale() / first_scale);
}

GradientsBefore::GradientsBefore(const at::Tensor& loss) {
  for_each_node(loss, [this](const torch::autograd::Node& node) {
    const at::Tensor* leaf = leaf_of(node);
    if (leaf == nullptr) return;
    leaves_.emplace_back(*leaf, leaf->grad().defined() ? leaf->grad().clone() : at::Tensor());
  });
}

bool GradientsBefore::have_overflowed() const {
  return !std::ranges::all_of(leaves_,
                              [](const auto& leaf) { return is_finite(leaf.first.grad()); });
}

void GradientsBefore::restore() const {
  for (const auto& [leaf, gradient] : leaves_) leaf.mutable_grad() = gradient;
}

}  // namespace fulmen::detail
