// How a built-in optimizer takes its parameters through the update kernels.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/optim/quantized_state.h>
#include <fulmen/optim/update_job.h>
#include <fulmen/precision/master_weights.h>
#include <fulmen/precision/stochastic_rounding.h>

namespace fulmen::detail {
namespace {

// ATen's fused optimizers too go by the order of memory, whatever the strides say.
bool has_one_layout(const at::Tensor& parameter, const MasterWeights* masters) {
  const at::Tensor* master = masters != nullptr ? masters->master_of(parameter) : nullptr;
  return same_layout(parameter, parameter.grad()) &&
         (master == nullptr || same_layout(parameter, *master));
}

bool suits_cpu_kernel(const at::Tensor& parameter, const MasterWeights* masters) {
  return is_flat(parameter) && is_flat(parameter.grad()) && has_one_layout(parameter, masters);
}

bool suits_device(const at::Tensor& parameter, const MasterWeights* masters) {
  return is_dense_real(parameter) && is_dense_real(parameter.grad()) &&
         has_one_layout(parameter, masters);
}

using Stretches = std::vector<std::pair<const char*, const char*>>;

void add_stretch(Stretches& stretches, const at::Tensor& tensor) {
  const auto* start = static_cast<const char*>(tensor.const_data_ptr());
  if (tensor.numel() > 0) stretches.emplace_back(start, start + tensor.nbytes());
}

// Two parameters may be views of the same memory, which two threads must not write.
bool overlap(Stretches& stretches) {
  std::ranges::sort(stretches);
  return std::ranges::adjacent_find(stretches, [](const auto& a, const auto& b) {
           return a.second > b.first;
         }) != stretches.end();
}

// The parameter may have got another type, layout or device since the slot was made.
void fit_slot(ParameterState& state, size_t index, const at::Tensor& parameter,
              at::ScalarType type) {
  at::Tensor& slot = state.slots[index];
  const bool is_laid_out =
      !parameter.is_non_overlapping_and_dense() || same_layout(slot, parameter);
  if (slot.scalar_type() == type && slot.device() == parameter.device() && is_laid_out) return;
  const at::Tensor earlier = std::exchange(slot, at::empty_like(parameter, type));
  if (type != at::kByte) {
    slot.copy_(earlier);
    return;
  }
  const at::Tensor values = decoded(code_of_slot(index), earlier, state.exponents[index]);
  state.exponents[index] = exponents_for(slot);
  encode(code_of_slot(index), values, slot, state.exponents[index],
         rounding_noise({{slot.numel(), /*seed=*/0}}, slot.device()));
}

UpdateJob job_for(const UpdateTensors& tensors, bool keeps_treated_gradients) {
  const at::Tensor& parameter = tensors.parameter;
  UpdateJob job{.count = static_cast<size_t>(parameter.numel()),
                .weights = FlatValues(parameter),
                .gradients = FlatValues(tensors.gradient)};
  if (tensors.master.defined())
    job.rounded_copy = std::exchange(job.weights, FlatValues(tensors.master));
  for (size_t index = 0; index < tensors.slots.size(); ++index) {
    if (tensors.slots[index].defined()) job.slots[index] = FlatValues(tensors.slots[index]);
    if (tensors.exponents[index].defined())
      job.exponents[index] = tensors.exponents[index].data_ptr<uint8_t>();
  }
  job.rounds_stochastically = tensors.rounds_stochastically;
  job.seed = static_cast<uint32_t>(tensors.seed);
  job.first_index = static_cast<uint32_t>(tensors.first_index());
  if (!keeps_treated_gradients) return job;
  // True values are often too small for float16.
  if (job.gradients.is_narrow() && tensors.widens_gradient)
    parameter.mutable_grad() = at::empty_like(parameter, at::kFloat);
  job.treated_gradients = FlatValues(parameter.grad());
  return job;
}

}  // namespace

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

at::ScalarType BuiltinOptimizer::slot_type(const at::Tensor& parameter, at::ScalarType type) const {
  if (!has_8_bit_state() || parameter.is_complex() || parameter.layout() != at::kStrided)
    return type;
  return parameter.numel() >= kFewestCodedValues ? at::kByte : c10::promoteTypes(type, at::kFloat);
}

UpdateTensors BuiltinOptimizer::tensors_for(const at::Tensor& parameter,
                                            const MasterWeights* masters, size_t group,
                                            uint64_t number, ParameterState& state,
                                            std::array<bool, 3> slots) const {
  const bool in_float32 = masters != nullptr && masters->steps_in_float32(parameter);
  const at::ScalarType own_type = in_float32 ? at::kFloat : parameter.scalar_type();
  const at::ScalarType stored_type = slot_type(parameter, own_type);
  const bool rounds = rounds_stochastically_ && own_type == at::kBFloat16;
  UpdateTensors tensors{.parameter = parameter,
                        .gradient = parameter.grad(),
                        .type = rounds || stored_type != own_type
                                    ? c10::promoteTypes(own_type, at::kFloat)
                                    : own_type,
                        .widens_gradient = own_type == at::kFloat,
                        .rounds_stochastically = rounds,
                        .seed = mix(state.step, number),
                        .group = group,
                        .step = state.step,
                        .slots_are_new = false};
  if (const at::Tensor* master = in_float32 ? masters->master_of(parameter) : nullptr)
    tensors.master = *master;
  for (size_t index = 0; index < slots.size(); ++index) {
    if (!slots[index]) continue;
    if (state.slots[index].defined()) {
      fit_slot(state, index, parameter, stored_type);
    } else {
      state.slots[index] = at::zeros_like(parameter, stored_type);
      if (stored_type == at::kByte) state.exponents[index] = exponents_for(state.slots[index]);
      tensors.slots_are_new = state.is_new[index] = true;
    }
    tensors.slots[index] = state.slots[index];
    tensors.exponents[index] = state.exponents[index];
  }
  // Autograd must learn of the write, as it would from any operation in place.
  parameter.unsafeGetTensorImpl()->bump_version();
  return tensors;
}

void BuiltinOptimizer::update_copies(const UpdateTensors& tensors) const {
  ParameterState wide{.step = tensors.step};
  const auto& [slots, exponents] = std::tie(tensors.slots, tensors.exponents);
  for (size_t index = 0; index < slots.size(); ++index) {
    // SGD tells its first step by the lack of its one slot.
    if (!slots[index].defined() || (tensors.slots_are_new && !slots[1].defined())) continue;
    wide.slots[index] =
        (exponents[index].defined() ? decoded(code_of_slot(index), slots[index], exponents[index])
                                    : slots[index])
            .to(tensors.type);
  }
  const at::Tensor weights = tensors.parameter.to(tensors.type);
  update(param_groups_[tensors.group].options(), weights, tensors.gradient.to(tensors.type), wide);
  const at::Tensor noise = rounding_noise({{weights.numel(), tensors.seed}}, weights.device());
  const auto store = [&](const at::Tensor& target, const at::Tensor& values) {
    if (tensors.rounds_stochastically && target.scalar_type() == at::kBFloat16)
      round_stochastically(values, noise);
    target.copy_(values);
  };
  store(tensors.parameter, weights);
  for (size_t index = 0; index < slots.size(); ++index) {
    if (exponents[index].defined()) {
      encode(code_of_slot(index), wide.slots[index], slots[index], exponents[index], noise);
    } else if (wide.slots[index].defined()) {
      store(slots[index], wide.slots[index].to_dense());
    }
  }
}

std::vector<const at::Tensor*> BuiltinOptimizer::with_gradients() const {
  std::vector<const at::Tensor*> parameters;
  for (const auto& group : param_groups_) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) parameters.push_back(&parameter);
    }
  }
  return parameters;
}

std::optional<Kernels> BuiltinOptimizer::device_kernels(const MasterWeights* masters) const {
  const auto first = std::ranges::find_if(
      param_groups_, [](const auto& group) { return !group.params().empty(); });
  if (first == param_groups_.end()) return std::nullopt;
  const c10::Device device = first->params().front().device();
  if (!device.is_cuda()) return std::nullopt;
  const std::vector<const at::Tensor*> parameters = with_gradients();
  bool has_float64 = false;
  Stretches stretches;
  for (const at::Tensor* parameter : parameters) {
    if (parameter->device() != device || !suits_device(*parameter, masters)) return std::nullopt;
    has_float64 = has_float64 || parameter->scalar_type() == at::kDouble;
    add_stretch(stretches, *parameter);
  }
  if (parameters.empty() || overlap(stretches)) return std::nullopt;
  return kernels_ == Kernels::cuda && !has_float64 && !has_8_bit_state() ? Kernels::cuda
                                                                         : Kernels::aten;
}

bool BuiltinOptimizer::can_scale_in_kernel(const MasterWeights& masters) const {
  return device_kernels(&masters) ||
         std::ranges::all_of(with_gradients(), [&](const at::Tensor* parameter) {
           return suits_cpu_kernel(*parameter, &masters);
         });
}

at::Tensor BuiltinOptimizer::step(LossClosure closure) {
  if (const auto guard = guard_.lock(); guard && guard->is_armed) {
    guard->has_stepped = true;
    throw Error("optimizer.step() was called on an optimizer that fulmen steps. Remove the call.");
  }
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  update_all(nullptr, {}, /*device_stats=*/nullptr, /*keeps_gradients=*/true);
  return loss;
}

void BuiltinOptimizer::begin_update(const MasterWeights* masters, bool takes_all,
                                    c10::function_ref<void(const UpdateTensors&)> take) {
  last_updated_.clear();
  uint64_t count = 0;
  for (size_t number = 0; number < param_groups_.size(); ++number) {
    const auto& group = param_groups_[number];
    const std::array<bool, 3> slots = slots_in_use(group.options());
    for (const at::Tensor& parameter : group.params()) {
      ++count;
      if (!parameter.grad().defined()) continue;
      ParameterState& state = states_[parameter.unsafeGetTensorImpl()];
      ++state.step;
      state.is_new = {};
      last_updated_.push_back(parameter.unsafeGetTensorImpl());
      if (takes_all || suits_cpu_kernel(parameter, nullptr)) {
        take(tensors_for(parameter, masters, number, count, state, slots));
      } else if (const at::ScalarType type = parameter.scalar_type();
                 slot_type(parameter, type) != type ||
                 (rounds_stochastically_ && type == at::kBFloat16 &&
                  parameter.layout() == at::kStrided)) {
        update_copies(tensors_for(parameter, masters, number, count, state, slots));
      } else {
        update(group.options(), as_real(parameter), as_real(parameter.grad()), state);
      }
    }
  }
}

void BuiltinOptimizer::update_all(const MasterWeights* masters, const PendingScale& pending,
                                  const DeviceGradStats* device_stats, bool keeps_gradients) {
  const c10::AutoGradMode no_grad(false);
  const std::optional<Kernels> on_device = device_kernels(masters);
  const bool takes_all = masters != nullptr || on_device;
  if (on_device == Kernels::aten) {
    std::vector<UpdateTensors> updates;
    begin_update(masters, takes_all, [&](const UpdateTensors& next) { updates.push_back(next); });
    update_with_aten(std::move(updates), pending, device_stats,
                     [&](size_t group, FusedUpdate& fused) {
                       update_fused(param_groups_[group].options(), fused);
                     });
    return;
  }
  // Each job is made while its tensors are in the cache, which counts when there are thousands.
  std::vector<UpdateJob> jobs;
  jobs.reserve(states_.size());
  Stretches written;
  written.reserve(states_.size());
  std::vector<at::Tensor> replaced_gradients;
  std::optional<std::tuple<size_t, int64_t, bool>> rule_is_for;
  UpdateRule rule{};
  c10::Device device = c10::kCPU;
  const bool keeps_treated = keeps_gradients && (device_stats != nullptr || !pending.is_none());
  begin_update(masters, takes_all, [&](const UpdateTensors& next) {
    const std::tuple key(next.group, next.step, next.slots_are_new);
    if (std::exchange(rule_is_for, key) != key)
      rule = rule_for(param_groups_[next.group].options(), next.step, next.slots_are_new);
    jobs.push_back(job_for(next, keeps_treated));
    jobs.back().rule = rule;
    if (!next.gradient.is_same(next.parameter.grad())) replaced_gradients.push_back(next.gradient);
    add_stretch(written, next.parameter);
    if (next.master.defined()) add_stretch(written, next.master);
    device = next.parameter.device();
  });
  if (on_device) {
    update_with_cuda(jobs, pending, device_stats, device);
  } else {
    update_on_cpu(jobs, pending, /*on_one_thread=*/overlap(written));
  }
}

void BuiltinOptimizer::step_unless(const at::Tensor& skips) {
  const DeviceGradStats device_stats{.non_finite = skips};
  last_updated_.clear();
  if (device_kernels(nullptr) || skips.item<float>() == 0)
    update_all(nullptr, {}, &device_stats, /*keeps_gradients=*/true);
}

void BuiltinOptimizer::uncount_update() {
  for (const void* parameter : std::exchange(last_updated_, {})) {
    ParameterState& state = states_.at(parameter);
    for (size_t index = 0; index < state.slots.size(); ++index) {
      if (state.is_new[index]) state.slots[index].reset();
    }
    if (--state.step == 0) states_.erase(parameter);
  }
}

}  // namespace fulmen::detail
