#include <fulmen/trainer/checkpoint/module_flags.h>
#include <torch/nn/module.h>

namespace fulmen::detail {
namespace {

// Calls `visit(name, value, set)` for each flag. Parents come first, since `train` also sets their
// children.
void for_each_flag(torch::nn::Module& module, const std::string& prefix, const auto& visit) {
  visit(prefix + "training", module.is_training(), [&](bool on) { module.train(on); });
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    visit(prefix + item.key() + ".requires_grad", item->requires_grad(),
          [&](bool on) { item->set_requires_grad(on); });
  }
  for (const auto& child : module.named_children())
    for_each_flag(*child.value(), prefix + child.key() + ".", visit);
}

}  // namespace

std::map<std::string, bool> ModuleFlags::present() const {
  std::map<std::string, bool> flags;
  for_each_flag(module_, "", [&](const std::string& name, bool value, const auto& /*set*/) {
    flags[name] = value;
  });
  return flags;
}

State ModuleFlags::state_dict() const {
  if (held_) return *held_;
  State state;
  for (const auto& [name, value] : present()) {
    if (at_start_.contains(name) && at_start_.at(name) != value)
      state.set_integer(name, value ? 1 : 0);
  }
  return state;
}

void ModuleFlags::load_state_dict(const State& state) {
  for_each_flag(module_, "", [&](const std::string& name, bool value, const auto& set) {
    const bool wanted = state.contains(name) ? state.integer(name) != 0 : at_start_.at(name);
    if (wanted != value) set(wanted);
  });
}

}  // namespace fulmen::detail
