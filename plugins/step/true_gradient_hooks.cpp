#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/step/true_gradient_hooks.h>
#include <fulmen/precision/scaled_gradient_guard.h>

namespace fulmen::detail {
namespace {

using torch::autograd::FunctionPostHook;
using torch::autograd::FunctionPreHook;
using torch::autograd::PostAccumulateGradHook;
using torch::autograd::variable_list;

// Each guard looks at every parameter, so where there are more hooks they take turns.
constexpr int64_t kGuardedHooks = 16;

variable_list all_unscaled(const ScaledPass& pass, variable_list gradients) {
  for (at::Tensor& gradient : gradients) gradient = pass.unscaled(gradient);
  return gradients;
}

variable_list all_scaled(const ScaledPass& pass, variable_list results,
                         const variable_list& originals) {
  for (size_t index = 0; index < std::min(results.size(), originals.size()); ++index)
    results[index] = pass.scaled(results[index], originals[index]);
  return results;
}

// The gradient of the hook's own parameter is true meanwhile. The others stay scaled.
void call_users_hook(ScaledPass& pass, const HookPlace& place, const std::function<void()>& call) {
  const auto exchange_own = [&](at::Tensor gradient) {
    if (!place.parameter.defined()) return at::Tensor();
    return std::exchange(place.parameter.mutable_grad(), std::move(gradient));
  };
  const at::Tensor before = exchange_own({});
  std::optional<ScaledGradientGuard> others;
  const bool has_turn = (pass.hook_calls++ + pass.number) % (1 + pass.hooks / kGuardedHooks) == 0;
  if (has_turn && pass.may_read_gradients(place.device))
    others.emplace(pass.parameters, ScaledGradientGuard::Depth::sampled);
  exchange_own(pass.unscaled(before));
  try {
    call();
  } catch (const c10::Error& error) {
    const std::string cause = message_of(error);
    if (cause.find("Half") == std::string::npos) throw;
    throw Error(fmt::format(
        "a tensor's hook failed: {}. It gets its true gradient in float32, so convert the other "
        "tensors that it uses to that type.",
        cause));
  }
  const at::Tensor after = exchange_own({});
  if (const auto misuse = others ? others->first_misuse() : std::nullopt) {
    throw Error(
        fmt::format("a tensor's hook in the backward pass {} while it was multiplied by the loss "
                    "scale. A hook has the true gradient of its own tensor only; "
                    "on_before_optimizer_step has them all.",
                    misuse->text()));
  }
  exchange_own(pass.scaled(after, before));
}

template <class Hook>
struct AroundUsersHook : Interposed<Hook> {
  AroundUsersHook(std::unique_ptr<Hook> users, HookPlace where, ScaledPass& shared)
      : Interposed<Hook>(shared, std::move(users)), place(std::move(where)) {
    ++shared.hooks;
  }

  HookPlace place;
};

struct AroundPreHook final : AroundUsersHook<FunctionPreHook> {
  using AroundUsersHook::AroundUsersHook;
  variable_list operator()(const variable_list& gradients) override {
    variable_list results;
    call_users_hook(*pass, place, [&] { results = (*inner)(all_unscaled(*pass, gradients)); });
    return all_scaled(*pass, std::move(results), gradients);
  }
};

struct AroundPostHook final : AroundUsersHook<FunctionPostHook> {
  using AroundUsersHook::AroundUsersHook;
  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    variable_list results;
    call_users_hook(*pass, place, [&] {
      results = (*inner)(all_unscaled(*pass, outputs), all_unscaled(*pass, inputs));
    });
    return all_scaled(*pass, std::move(results), outputs);
  }
};

struct AroundAccumulatedHook final : AroundUsersHook<PostAccumulateGradHook> {
  using AroundUsersHook::AroundUsersHook;
  void operator()(const at::Tensor& parameter) override {
    call_users_hook(*pass, place, [&] { (*inner)(parameter); });
  }
};

struct UnscalingHook final : Interposed<FunctionPreHook> {
  using Interposed::Interposed;
  variable_list operator()(const variable_list& gradients) override {
    return all_unscaled(*pass, gradients);
  }
};

}  // namespace

void give_true_gradients(std::unique_ptr<FunctionPreHook>& hook, const HookPlace& place,
                         ScaledPass& pass) {
  hook = std::make_unique<AroundPreHook>(std::move(hook), place, pass);
}

void give_true_gradients(std::unique_ptr<FunctionPostHook>& hook, const HookPlace& place,
                         ScaledPass& pass) {
  hook = std::make_unique<AroundPostHook>(std::move(hook), place, pass);
}

void give_true_gradients(std::unique_ptr<PostAccumulateGradHook>& hook, const HookPlace& place,
                         ScaledPass& pass) {
  hook = std::make_unique<AroundAccumulatedHook>(std::move(hook), place, pass);
}

std::unique_ptr<FunctionPreHook> make_unscaling_hook(ScaledPass& pass) {
  return std::make_unique<UnscalingHook>(pass, nullptr);
}

}  // namespace fulmen::detail
