// The default step on a GPU, in ATen's multi-tensor and fused operations.
#include <ATen/ops/_foreach_abs.h>
#include <ATen/ops/_foreach_clamp_max.h>
#include <ATen/ops/_foreach_clamp_min.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sign.h>
#include <ATen/ops/_foreach_sub.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <fulmen/optim/device_step.h>
#include <fulmen/precision/kernels.h>

#include <map>

namespace fulmen::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

Tensors copies_as(const Tensors& tensors, at::ScalarType type) {
  Tensors copies;
  copies.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) copies.push_back(at::empty_like(tensor, type));
  at::_foreach_copy_(copies, tensors);
  return copies;
}

// Where a hook has changed a 16-bit weight, its master takes that value.
void adopt_all_changes(const Tensors& narrow, const Tensors& masters) {
  const Tensors present = copies_as(narrow, at::kFloat);
  const Tensors changed = copies_as(copies_as(masters, narrow.front().scalar_type()), at::kFloat);
  at::_foreach_sub_(changed, present);
  at::_foreach_abs_(changed);
  at::_foreach_sign_(changed);
  at::_foreach_lerp_(masters, present, changed);
}

// The fused operations take one float32 divisor, which covers neither float64 nor a clip by value.
void prepare_gradients(FusedUpdate& update, const PendingScale& pending,
                       const DeviceGradStats* device_stats) {
  const at::Tensor& first = update.gradients.front();
  if (device_stats != nullptr) update.non_finite = device_stats->non_finite;
  const double factor = pending.unscale * pending.clip;
  if (device_stats != nullptr && device_stats->clip.defined()) {
    update.divisor = device_stats->clip.mul(factor).reciprocal_();
  } else if (factor != 1) {
    update.divisor = at::full({}, 1 / factor, first.options().dtype(at::kDouble));
  }
  if (update.divisor && first.scalar_type() != at::kDouble)
    update.divisor = update.divisor->to(at::kFloat);
  const bool limits = pending.limit != PendingScale::kNoLimit;
  if (limits || first.scalar_type() == at::kDouble) update.divide_gradients();
  if (!limits) return;
  at::_foreach_clamp_min_(update.gradients, -pending.limit);
  at::_foreach_clamp_max_(update.gradients, pending.limit);
}

// Tensors that one launch can take, or stretches of them.
struct Launch {
  void add(const UpdateTensors& tensors, int64_t start, int64_t count) {
    // All of them have one dense layout.
    const auto stretch = [&](const at::Tensor& tensor) {
      if (count == tensor.numel()) return tensor;
      return tensor.detach().as_strided({count}, {1}, tensor.storage_offset() + start);
    };
    parameters.push_back(stretch(tensors.parameter));
    update.weights.push_back(tensors.master.defined() ? stretch(tensors.master)
                                                      : parameters.back());
    update.gradients.push_back(stretch(tensors.gradient));
    for (size_t slot = 0; slot < update.slots.size(); ++slot) {
      if (tensors.slots[slot].defined()) update.slots[slot].push_back(stretch(tensors.slots[slot]));
    }
    values += count;
  }

  FusedUpdate update;
  Tensors parameters;
  int64_t values = 0;
};

// 16-bit weights pass through float32 copies, which are made for a sixteenth of them at a time.
std::vector<Launch> launches_for(const std::vector<UpdateTensors>& alike, bool widens) {
  constexpr int64_t kFewestValues = 1 << 16;
  int64_t most = 0;
  for (const UpdateTensors& tensors : alike) most += tensors.parameter.numel();
  if (widens) most = (most / 16 / kFewestValues + 1) * kFewestValues;
  std::vector<Launch> launches;
  for (const UpdateTensors& tensors : alike) {
    const int64_t size = tensors.parameter.numel();
    for (int64_t start = 0; start < size; start += most) {
      const int64_t count = std::min(most, size - start);
      if (launches.empty() || launches.back().values + count > most)
        launches.push_back({{.step = tensors.step, .slots_are_new = tensors.slots_are_new}});
      launches.back().add(tensors, start, count);
    }
  }
  return launches;
}

void widen_gradients(std::vector<UpdateTensors>& alike) {
  Tensors gradients;
  for (const UpdateTensors& tensors : alike) gradients.push_back(tensors.gradient);
  gradients = copies_as(gradients, alike.front().type);
  for (size_t index = 0; index < alike.size(); ++index)
    alike[index].parameter.mutable_grad() = alike[index].gradient = gradients[index];
}

void update_alike(std::vector<UpdateTensors>& alike, const PendingScale& pending,
                  const DeviceGradStats* device_stats,
                  c10::function_ref<void(size_t, FusedUpdate&)> rule) {
  const UpdateTensors& first = alike.front();
  const bool widens = first.parameter.scalar_type() != first.type;
  if (first.gradient.scalar_type() != first.type) widen_gradients(alike);
  for (auto& [update, parameters, values] : launches_for(alike, widens)) {
    if (first.master.defined()) {
      adopt_all_changes(parameters, update.weights);
    } else if (widens) {
      update.weights = copies_as(parameters, first.type);
    }
    prepare_gradients(update, pending, device_stats);
    rule(first.group, update);
    if (widens) at::_foreach_copy_(parameters, std::exchange(update.weights, {}));
  }
}

}  // namespace

DeviceGradStats check_finite_and_norm(const Tensors& gradients, double unscale, double max_norm) {
  const at::Tensor norms = norms_on_device(gradients).mul_(unscale);
  const at::Tensor norm = norms.norm();
  // A comparison is one launch, where isfinite is several. NaN fails it too.
  const at::Tensor is_finite = norms.lt(HUGE_VAL).to(at::kDouble);
  return {.findings = at::stack({norm, is_finite.argmin().to(at::kDouble)}),
          .non_finite = norm.lt(HUGE_VAL).logical_not_().to(at::kFloat),
          .clip = max_norm == 0
                      ? at::Tensor()
                      : norm.add(kClipEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1)};
}

void FusedUpdate::divide_gradients() {
  if (divisor) at::_foreach_div_(gradients, *std::exchange(divisor, std::nullopt));
}

void FusedUpdate::subtract(at::TensorList targets, at::TensorList amounts, double share) const {
  at::_fused_sgd_(targets, amounts, {}, /*weight_decay=*/0, /*momentum=*/0, /*lr=*/share,
                  /*dampening=*/0, /*nesterov=*/false, /*maximize=*/false, /*is_first_step=*/false,
                  /*grad_scale=*/std::nullopt, non_finite);
}

void update_with_aten(std::vector<UpdateTensors> updates, const PendingScale& pending,
                      const DeviceGradStats* device_stats,
                      c10::function_ref<void(size_t, FusedUpdate&)> rule) {
  using Likeness = std::tuple<size_t, int64_t, bool, bool, at::ScalarType, at::ScalarType>;
  std::map<Likeness, std::vector<UpdateTensors>> lists;
  for (UpdateTensors& tensors : updates) {
    if (tensors.parameter.numel() == 0) continue;
    lists[{tensors.group, tensors.step, tensors.slots_are_new, tensors.master.defined(),
           tensors.parameter.scalar_type(), tensors.gradient.scalar_type()}]
        .push_back(std::move(tensors));
  }
  for (auto& [likeness, alike] : lists) update_alike(alike, pending, device_stats, rule);
}

}  // namespace fulmen::detail
