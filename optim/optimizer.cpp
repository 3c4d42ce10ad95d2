#include <ATen/ops/zeros_like.h>
#include <fulmen/optim/optimizer.h>
#include <torch/serialize/archive.h>

namespace fulmen::detail {
namespace {

std::string archive_key(size_t group, size_t index, const std::string& name) {
  return std::to_string(group) + "/" + std::to_string(index) + "/" + name;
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
    if (slot.defined()) state.set_tensor(slot_names_[index], slot);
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
    if (name != nullptr && state.contains(name)) {
      own.slot(index, as_real(parameter)).copy_(state.tensor(name));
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
  for (size_t group = 0; group < param_groups_.size(); ++group) {
    const auto& parameters = param_groups_[group].params();
    for (size_t index = 0; index < parameters.size(); ++index) {
      State state;
      for (const char* name : {"step", slot_names_[0], slot_names_[1], slot_names_[2]}) {
        at::Tensor value;
        if (name != nullptr && archive.try_read(archive_key(group, index, name), value, true)) {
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
