#pragma once

#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <fulmen/core/schema.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/custom_optimizer.h>
#include <fulmen/optim/device_step.h>
#include <fulmen/optim/group_of.h>

#include <unordered_map>

namespace fulmen::detail {

/// An optimizer that steps one parameter at a time in LibTorch's operations, with no kernel of
/// its own.
template <class OptionsType>
class PlainOptimizer : public torch::optim::Optimizer,
                       public PerParameterState,
                       public SkippableStep {
 public:
  using Options = OptionsType;
  explicit PlainOptimizer(const std::vector<ParameterGroup>& groups, const Options& options = {})
      : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                  std::make_unique<Group>(options)) {
    for (const ParameterGroup& group : groups)
      param_groups_.emplace_back(group.parameters, Group::make(group, options));
  }
  explicit PlainOptimizer(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : PlainOptimizer({ParameterGroup{parameters}}, options) {}

  at::Tensor step(LossClosure closure = nullptr) final {
    at::Tensor loss;
    if (closure) {
      const c10::AutoGradMode with_grad(true);
      loss = closure();
    }
    step_unless({});
    return loss;
  }

  State state_of(const at::Tensor& parameter) const final {
    const auto found = states_.find(parameter.unsafeGetTensorImpl());
    return found != states_.end() ? found->second : State();
  }

  void load_state_of(const at::Tensor& parameter, const State& state) final {
    State& own = states_[parameter.unsafeGetTensorImpl()] = state;
    for (const auto& [name, value] : state.tensors()) {
      if (name != "step") own.set_tensor(name, at::zeros_like(parameter).copy_(value));
    }
  }

 protected:
  virtual void update(const at::Tensor& parameter, const at::Tensor& gradient, State& state,
                      const Options& options) const = 0;

 private:
  // Each parameter is stepped in any case, and then put back if the flag is set.
  void step_unless(const at::Tensor& skips) final {
    const c10::AutoGradMode no_grad(false);
    const at::Tensor is_skipped = skips.defined() ? skips.ne(0) : skips;
    states_before_.clear();
    for (const auto& group : param_groups_) {
      for (const at::Tensor& parameter : group.params()) {
        if (!parameter.grad().defined() || parameter.numel() == 0) continue;
        State& state = states_[parameter.unsafeGetTensorImpl()];
        std::vector<std::pair<at::Tensor, at::Tensor>> copies;
        if (skips.defined()) {
          states_before_[parameter.unsafeGetTensorImpl()] = state;
          copies.emplace_back(parameter.detach(), parameter.clone());
          for (const auto& [name, value] : state.tensors()) {
            if (name != "step") copies.emplace_back(value, value.clone());
          }
        }
        update(parameter, parameter.grad().to_dense(), state,
               dynamic_cast<const Group&>(group.options()).values);
        for (auto& [now, before] : copies) at::where_out(now, is_skipped, before, now);
      }
    }
  }
  void uncount_update() final {
    for (const auto& [parameter, state] : std::exchange(states_before_, {}))
      states_[parameter] = state;
  }

  using Group = GroupOf<Options>;

  std::unordered_map<const void*, State> states_;
  /// They share the tensors, but lack the last update's count and what it has added.
  std::unordered_map<const void*, State> states_before_;
};

/// Counts an update in the state's "step", and returns the count.
inline int64_t count_step(State& state) {
  const int64_t step = state.contains("step") ? state.integer("step") + 1 : 1;
  state.set_integer("step", step);
  return step;
}

}  // namespace fulmen::detail
