#include <ATen/ops/stack.h>
#include <fulmen/backend/device/backlog.h>
#include <fulmen/backend/device/index_check.h>
#include <fulmen/backend/device/transfer.h>
#include <torch/csrc/autograd/graph_task.h>

namespace fulmen::detail {

at::Tensor checked_indices(const at::Tensor& values, int64_t count, const at::Tensor& is_ignored,
                           std::function<void(double)> refuse) {
  at::Tensor whole = values.to(at::kLong);
  const at::Tensor is_wrong = values.ne(whole.clamp(0, count - 1));
  if (is_ignored.defined()) is_wrong.masked_fill_(is_ignored, false);
  if (values.numel() == 0 || (values.is_cpu() && !is_wrong.any().item<bool>())) return whole;
  // A recomputation meets what its first pass has checked.
  if (values.is_cpu() || torch::autograd::get_current_graph_task_id() == -1) {
    const auto [any, place] = is_wrong.flatten().to(at::kDouble).max(0);
    const Readback found(at::stack({any, values.take(place).to(at::kDouble)}));
    const auto check = [found, refuse = std::move(refuse)] {
      if (found.values()[0] != 0) refuse(found.values()[1]);
    };
    if (Backlog::current != nullptr && !values.is_cpu()) {
      Backlog::current->add(check);
    } else {
      check();
    }
  }
  return whole.masked_fill(is_wrong, 0);
}

at::Tensor checked_targets(const at::Tensor& targets, int64_t classes, int64_t ignore_index) {
  if (targets.is_cpu() || targets.scalar_type() != at::kLong) return targets;
  return checked_indices(targets, classes, targets.eq(ignore_index), [](double target) {
    TORCH_CHECK_INDEX(false, "Target ", static_cast<int64_t>(target), " is out of bounds.");
  });
}

}  // namespace fulmen::detail
