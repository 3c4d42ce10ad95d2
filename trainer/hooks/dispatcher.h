#pragma once

#include <fulmen/core/overrides.h>
#include <fulmen/core/profiler.h>
#include <fulmen/plugins/step/order_guard.h>
#include <fulmen/precision/operand_types.h>
#include <fulmen/trainer/hooks/hook_table.h>
#include <fulmen/trainer/hooks/rank_sync.h>
#include <fulmen/trainer/module.h>

#include <unordered_map>

namespace fulmen::detail {

/// The one way in which the trainer calls user code.
class Dispatcher {
 public:
  struct Listener {
    Hooks* hooks;
    /// The module's is `general`.
    Callback::Role role;
  };

  /// The callbacks that save must be last in the list.
  Dispatcher(Module& module, const std::vector<std::shared_ptr<Callback>>& callbacks,
             ErrorContext& errors, OrderGuard& guard, RankSync& sync)
      : module_(module), errors_(errors), guard_(guard), sync_(sync) {
    for (const auto& callback : callbacks) all_.push_back({callback.get(), callback->role()});
    // Ahead of the callbacks that save, or a checkpoint would miss what the module does in a hook.
    all_.insert(std::ranges::find_if(all_, saves), {&module, Callback::Role::general});
  }

  /// Calls a hook of the table on all who listen to it.
  template <class Owner, class... Parameters>
  void call(const Hook<Owner, Parameters...>& hook, auto&&... arguments) {
    const std::vector<Listener>& listening = listeners(hook);
    const auto savers = std::ranges::find_if(listening, saves);
    const auto call_one = [&](const Listener& listener) {
      auto& owner = static_cast<Owner&>(*listener.hooks);
      invoke(owner, hook.name, [&] { (owner.*hook.function)(module_.context(), arguments...); });
    };
    std::for_each(listening.begin(), savers, call_one);
    if (hook.sync != Sync::none) sync_.meet(hook.name);
    std::for_each(savers, listening.end(), call_one);
    if (hook.sync == Sync::flush) sync_.flush(hook.name);
  }

  /// Runs `owner`'s function of this name. It is timed and named in errors, and the run ends if it
  /// has broken the order of the step.
  void invoke(const auto& owner, ErrorContext::Function function, const auto& code) {
    const Span span(function.name, typeid(owner));
    const auto as_owner = [this, &owner, function](const auto& work) {
      ForwardScope scope(c10::kCPU);
      if (types_.rules.narrow) intercept(scope, &types_);
      errors_.run(owner, function, [&] {
        if (!checks_order_) {
          work();
          return;
        }
        guard_.refusing_steps("", work);
        guard_.refuse_altered_gradient();
      });
    };
    Backlog::within(as_owner, code);
  }
  /// A model with weights of this type keeps float32 buffers, and a hook may bring the two
  /// together.
  void allow_mixed_types(std::optional<at::ScalarType> narrow) { types_.rules.narrow = narrow; }
  /// For the code that cleans up after a failure, which is not to be blamed for it.
  void stop_checking_order() { checks_order_ = false; }

  /// Those whose class overrides the hook, in order. It is worked out once.
  template <class Owner, class... Parameters>
  const std::vector<Listener>& listeners(const Hook<Owner, Parameters...>& hook) {
    const auto [entry, is_new] = by_hook_.try_emplace(&hook);
    if (!is_new) return entry->second;
    const Owner plain;
    for (const Listener& listener : all_) {
      const auto* owner = dynamic_cast<const Owner*>(listener.hooks);
      const bool is_monitor = listener.role == Callback::Role::monitor || saves(listener);
      if ((hook.audience == Audience::all || is_monitor == (hook.audience == Audience::monitors)) &&
          owner != nullptr && overrides(*owner, plain, hook.function) &&
          owner->uses_hook(hook.name))
        entry->second.push_back(listener);
    }
    return entry->second;
  }
  bool has_listeners(const auto& hook) { return !listeners(hook).empty(); }
  const std::vector<Listener>& all_listeners() const { return all_; }

 private:
  static bool saves(const Listener& listener) {
    return listener.role == Callback::Role::checkpoint;
  }

  Module& module_;
  ErrorContext& errors_;
  OrderGuard& guard_;
  RankSync& sync_;
  std::vector<Listener> all_;
  std::unordered_map<const void*, std::vector<Listener>> by_hook_;
  FixedTypes types_;
  bool checks_order_ = true;
};

}  // namespace fulmen::detail
