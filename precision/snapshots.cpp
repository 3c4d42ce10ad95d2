#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/snapshots.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

bool same_form(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && a.sizes() == b.sizes() && a.options().type_equal(b.options());
}

}  // namespace

void BufferSnapshot::take(std::vector<at::Tensor> buffers) {
  const c10::AutoGradMode no_grad(false);
  std::erase_if(buffers, [](const at::Tensor& buffer) {
    return !buffer.defined() || !buffer.is_floating_point() || buffer.layout() != at::kStrided;
  });
  buffers_ = std::move(buffers);
  copies_.resize(buffers_.size());
  for (size_t index = 0; index < buffers_.size(); ++index) {
    if (!same_form(copies_[index], buffers_[index]))
      copies_[index] = at::empty_like(buffers_[index]);
  }
  copy_all(copies_, buffers_);
}

void BufferSnapshot::repair_without_waiting() {
  const c10::AutoGradMode no_grad(false);
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> flat_now;
  std::vector<at::Tensor> flat_before;
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const at::Tensor& buffer = buffers_[index];
    if (!same_form(copies_[index], buffer) || !buffer.is_non_overlapping_and_dense() ||
        buffer.device() != buffers_.front().device())
      continue;
    targets.push_back(buffer);
    flat_now.push_back(buffer.reshape({-1}));
    flat_before.push_back(copies_[index].reshape({-1}));
  }
  buffers_.clear();
  if (targets.empty()) return;
  const at::Tensor now = at::cat(flat_now);
  const at::Tensor before = at::cat(flat_before);
  const at::Tensor kept = at::where(at::isfinite(before).gt(at::isfinite(now)).any(), before, now);
  std::vector<at::Tensor> parts;
  int64_t start = 0;
  for (const at::Tensor& target : targets) {
    parts.push_back(kept.narrow(0, start, target.numel()).view(target.sizes()));
    start += target.numel();
  }
  copy_all(targets, parts);
}

void BufferSnapshot::repair() {
  const c10::AutoGradMode no_grad(false);
  const std::vector<double> norms = scale_and_measure(buffers_, 1);
  bool poisoned = false;
  for (size_t index = 0; index < buffers_.size() && !poisoned; ++index) {
    const at::Tensor& now = buffers_[index];
    const at::Tensor& before = copies_[index];
    // An attention mask holds infinities on purpose; a running minimum may start as one.
    poisoned = !std::isfinite(norms[index]) && same_form(before, now) && !now.equal(before) &&
               at::isfinite(before).gt(at::isfinite(now)).any().item<bool>();
  }
  for (size_t index = 0; poisoned && index < buffers_.size(); ++index) {
    if (same_form(copies_[index], buffers_[index])) buffers_[index].copy_(copies_[index]);
  }
  buffers_.clear();
}

at::Tensor BufferSnapshot::copy_of(const at::Tensor& buffer) const {
  const auto found =
      std::ranges::find_if(buffers_, [&](const at::Tensor& own) { return own.is_same(buffer); });
  return found != buffers_.end() ? copies_[found - buffers_.begin()] : at::Tensor();
}

WeightCopy::WeightCopy(std::vector<at::Tensor> weights) : weights_(std::move(weights)) {
  copies_.reserve(weights_.size());
  for (const at::Tensor& weight : weights_) copies_.push_back(weight.detach().clone());
}

bool WeightCopy::differs() const {
  return !std::ranges::equal(weights_, copies_,
                             [](const at::Tensor& a, const at::Tensor& b) { return a.equal(b); });
}

void WeightCopy::restore() const {
  for (size_t index = 0; index < weights_.size(); ++index)
    weights_[index].detach().copy_(copies_[index]);
}

}  // namespace fulmen::detail
