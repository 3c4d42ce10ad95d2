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
#include <fulmen/optim/quantized_state.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/stochastic_rounding.h>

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

// The copies follow one another in one block, so that one launch can round them all.
Tensors flat_copies_as(const Tensors& tensors, at::ScalarType type) {
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  const at::Tensor block = tensors.front().new_empty({count}, type);
  Tensors copies;
  copies.reserve(tensors.size());
  for (int64_t start = 0; const at::Tensor& tensor : tensors)
    copies.push_back(block.as_strided(tensor.sizes(), tensor.strides(),
                                      std::exchange(start, start + tensor.numel())));
  at::_foreach_copy_(copies, tensors);
  return copies;
}

void round_flat_copies(const Tensors& copies, const at::Tensor& noise) {
  round_stochastically(copies.front().as_strided(noise.sizes(), {1}), noise);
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
      if (!tensors.exponents[slot].defined()) continue;
      constexpr auto kBlock = static_cast<int64_t>(kCodeBlock);
      exponents[slot].push_back(
          tensors.exponents[slot].slice(0, start / kBlock, (start + count + kBlock - 1) / kBlock));
    }
    stretches.push_back({count, tensors.seed, tensors.first_index() + start});
    values += count;
  }

  /// Replaces the gradients and slots by copies in the type that is stepped.
  void load(at::ScalarType type) {
    if (update.gradients.front().scalar_type() != type)
      gradients = std::exchange(update.gradients, copies_as(update.gradients, type));
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      Tensors& own = update.slots[slot];
      if (own.empty() || own.front().scalar_type() == type) continue;
      slots[slot] = own;
      if (exponents[slot].empty()) own = flat_copies_as(own, type);
      for (size_t index = 0; index < exponents[slot].size(); ++index)
        own[index] = decoded(code_of_slot(slot), own[index], exponents[slot][index]).to(type);
    }
  }

  /// Undoes that. The weights are rounded where they are.
  void store(bool rounds_stochastically) {
    if (!gradients.empty()) at::_foreach_copy_(gradients, update.gradients);
    const at::Tensor noise = rounds_stochastically || !exponents[0].empty()
                                 ? rounding_noise(stretches, parameters.front().device())
                                 : at::Tensor();
    if (rounds_stochastically) round_flat_copies(update.weights, noise);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      int64_t start = 0;
      for (size_t index = 0; index < exponents[slot].size(); start += stretches[index++].count) {
        encode(code_of_slot(slot), update.slots[slot][index], slots[slot][index],
               exponents[slot][index], noise.narrow(0, start, stretches[index].count),
               update.non_finite.value_or(at::Tensor()));
      }
      if (slots[slot].empty() || !exponents[slot].empty()) continue;
      if (rounds_stochastically) round_flat_copies(update.slots[slot], noise);
      at::_foreach_copy_(slots[slot], update.slots[slot]);
    }
  }

  FusedUpdate update;
  Tensors parameters;
  /// The originals, where `update` has copies.
  Tensors gradients;
  std::array<Tensors, 3> slots;
  std::array<Tensors, 3> exponents;
  std::vector<NoiseStretch> stretches;
  int64_t values = 0;
};

// 16-bit weights and 8-bit slots pass through float32 copies, which are made for a sixteenth of
// them at a time.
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
  if (first.widens_gradient && first.gradient.scalar_type() != first.type) widen_gradients(alike);
  for (Launch& planned : launches_for(alike, widens || first.exponents[0].defined())) {
    // Its copies end with it.
    Launch launch = std::move(planned);
    FusedUpdate& update = launch.update;
    if (first.master.defined()) {
      adopt_all_changes(launch.parameters, update.weights);
    } else if (widens) {
      update.weights = flat_copies_as(launch.parameters, first.type);
    }
    launch.load(first.type);
    prepare_gradients(update, pending, device_stats);
    rule(first.group, update);
    launch.store(first.rounds_stochastically);
    if (widens) at::_foreach_copy_(launch.parameters, update.weights);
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
  using Likeness = std::tuple<size_t, int64_t, bool, bool, bool, at::ScalarType, at::ScalarType>;
  std::map<Likeness, std::vector<UpdateTensors>> lists;
  for (UpdateTensors& tensors : updates) {
    if (tensors.parameter.numel() == 0) continue;
    lists[{tensors.group, tensors.step, tensors.slots_are_new, tensors.master.defined(),
           tensors.exponents[0].defined(), tensors.parameter.scalar_type(),
           tensors.gradient.scalar_type()}]
        .push_back(std::move(tensors));
  }
  for (auto& [likeness, alike] : lists) update_alike(alike, pending, device_stats, rule);
}

}  // namespace fulmen::detail
