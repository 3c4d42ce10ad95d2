#pragma once

#include <fulmen/core/state.h>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

/// Which parameters are frozen, and which submodules are in eval mode. A hook may have set those in
/// an epoch that a resumed run does not start again. Only changes since `begin` are state, so a
/// module that is now built with other flags keeps them.
class ModuleFlags : public Stateful {
 public:
  explicit ModuleFlags(torch::nn::Module& module) : module_(module) {}

  void begin() { at_start_ = present(); }

  /// Has `state_dict` return this in place of the live flags, as during a validation.
  void hold(State flags) { held_ = std::move(flags); }
  std::optional<State> release() { return std::exchange(held_, std::nullopt); }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  std::map<std::string, bool> present() const;

  torch::nn::Module& module_;
  std::map<std::string, bool> at_start_;
  std::optional<State> held_;
};

}  // namespace fulmen::detail
