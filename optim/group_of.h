#pragma once

#include <fulmen/core/schema.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/custom_optimizer.h>

namespace fulmen::detail {

void check_nesterov(bool nesterov, double momentum, double dampening);

/// A parameter group's options, for an optimizer that has them in a plain struct.
template <class Options>
struct GroupOf final : GroupOptions {
  explicit GroupOf(const Options& options) : values(checked(options, "optimizer")) {
    if constexpr (requires { values.dampening; })
      check_nesterov(values.nesterov, values.momentum, values.dampening);
  }
  /// With what the group sets for itself.
  static std::unique_ptr<GroupOf> make(const ParameterGroup& group, Options options) {
    options.lr = group.lr.value_or(options.lr);
    options.weight_decay = group.weight_decay.value_or(options.weight_decay);
    return std::make_unique<GroupOf>(options);
  }

  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<GroupOf>(values);
  }
  double get_lr() const override { return values.lr; }
  void set_lr(double lr) override { values.lr = lr; }
  void set_momentum([[maybe_unused]] double momentum) override {
    if constexpr (requires { values.betas; }) {
      values.betas[0] = momentum;
    } else if constexpr (requires { values.momentum; }) {
      values.momentum = momentum;
    } else {
      refuse_momentum();
    }
  }
  GroupSettings settings() const override {
    GroupSettings all{.lr = values.lr, .weight_decay = values.weight_decay};
    if constexpr (requires { values.betas; }) all.momentum = values.betas[0];
    if constexpr (requires { values.momentum; }) all.momentum = values.momentum;
    return all;
  }

  Options values;
};

}  // namespace fulmen::detail
