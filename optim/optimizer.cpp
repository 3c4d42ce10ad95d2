#include <ATen/ops/empty_strided.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/optim/quantized_state.h>
#include <torch/serialize/archive.h>

namespace fulmen::detail {
namespace {

std::string archive_key(size_t group, size_t index, const std::string& name) {
  return std::to_string(group) + "/" + std::to_string(index) + "/" + name;
}

// Blocks of codes follow the order of memory, which a file does not keep.
constexpr const char* kStridesKey = "strides";

std::string exponents_key(const char* slot) { return std::string(slot) + "_exponents"; }

at::Tensor saved_codes(const State& state, const char* slot, const at::Tensor& parameter) {
  const at::Tensor strides = state.tensor(kStridesKey).cpu().contiguous();
  const at::Tensor codes = at::empty_strided(
      parameter.sizes(), {strides.const_data_ptr<int64_t>(), size_t(strides.numel())},
      parameter.options().dtype(at::kByte));
  if (codes.is_non_overlapping_and_dense()) return codes.copy_(state.tensor(slot));
  throw InputError(
      "the optimizer's 8-bit state does not fit its parameter. Use another checkpoint.");
}

}  // namespace

at::Tensor& ParameterState::slot(size_t index, const at::Tensor& parameter) {
  if (!slots[index].defined()) slots[index] = at::zeros_like(parameter);
  return slots[index];
}

BuiltinOptimizer::BuiltinOptimizer(std::unique_ptr<GroupOptions> defaults, SlotNames slot_names)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)),
      slot_names_(slot_names) {}

State BuiltinOptimizer::state_of(const at::Tensor& parameter) const {
  State state;
  const auto found = states_.find(parameter.unsafeGetTensorImpl());
  if (found == states_.end()) return state;
  state.set_integer("step", found->second.step);
  for (size_t index = 0; index < slot_names_.size(); ++index) {
    const at::Tensor& slot = found->second.slots[index];
    if (!slot.defined()) continue;
    state.set_tensor(slot_names_[index], slot);
    if (slot.scalar_type() != at::kByte) continue;
    state.set_tensor(exponents_key(slot_names_[index]), found->second.exponents[index]);
    state.set_tensor(kStridesKey, at::tensor(slot.strides(), at::kLong));
  }
  return state;
}

void BuiltinOptimizer::load_state_of(const at::Tensor& parameter, const State& state) {
  states_.erase(parameter.unsafeGetTensorImpl());
  if (state.empty()) return;
  ParameterState& own = states_[parameter.unsafeGetTensorImpl()];
  if (state.contains("step")) own.step = state.integer("step");
  const c10::AutoGradMode no_grad(false);
  for (size_t index = 0; index < slot_names_.size(); ++index) {
    const char* name = slot_names_[index];
    if (name == nullptr || !state.contains(name)) continue;
    const at::Tensor real = as_real(parameter);
    if (const at::ScalarType type = slot_type(parameter, real.scalar_type()); type != at::kByte) {
      own.slots[index] = at::zeros_like(real, type).copy_(state.tensor(name));
    } else {
      own.slots[index] = saved_codes(state, name, parameter);
      own.exponents[index] =
          exponents_for(own.slots[index]).copy_(state.tensor(exponents_key(name)));
    }
  }
}

void BuiltinOptimizer::save(torch::serialize::OutputArchive& archive) const {
  for (size_t group = 0; group < param_groups_.size(); ++group) {
    const auto& parameters = param_groups_[group].params();
    for (size_t index = 0; index < parameters.size(); ++index) {
      const State state = state_of(parameters[index]);
      for (const auto& [name, value] : state.tensors()) {
        archive.write(archive_key(group, index, name), value, /*is_buffer=*/true);
      }
    }
  }
}

void BuiltinOptimizer::load(torch::serialize::InputArchive& archive) {
  std::vector<std::string> names = {"step", kStridesKey};
  for (const char* slot : slot_names_) {
    if (slot != nullptr) names.insert(names.end(), {slot, exponents_key(slot)});
  }
  for (size_t group = 0; group < param_groups_.size(); ++group) {
    const auto& parameters = param_groups_[group].params();
    for (size_t index = 0; index < parameters.size(); ++index) {
      State state;
      for (const std::string& name : names) {
        at::Tensor value;
        if (archive.try_read(archive_key(group, index, name), value, true)) {
          state.set_tensor(name, value);
        }
      }
      load_state_of(parameters[index], state);
    }
  }
}

void describe_common_options(Schema& schema, bool& maximize) {
  schema.field("maximize", maximize, "Climb the loss instead of descending it");
  for (const char* name : {"foreach", "fused", "capturable"}) schema.without_effect(name);
  schema.unsupported("differentiable", {"false"}, "Autograd does not see the step.");
}

at::Tensor penalized(const at::Tensor& gradient, const at::Tensor& parameter, bool maximize,
                     double weight_decay) {
  const at::Tensor directed = maximize ? gradient.neg() : gradient;
  return weight_decay == 0 ? directed : directed.to_dense().add(parameter, weight_decay);
}

}  // namespace fulmen::detail
