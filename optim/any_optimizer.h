#pragma once

#include <fulmen/optim/parameter_group.h>

namespace torch::optim {
class Optimizer;
}

// One way to reach the settings of fulmen's, LibTorch's and a user's optimizers.
namespace fulmen::detail {

/// Whether it is one of the classes that are known never to evaluate the loss a second time.
bool is_first_order(torch::optim::Optimizer& optimizer);
bool is_lbfgs(torch::optim::Optimizer& optimizer);

std::vector<GroupSettings> group_settings(torch::optim::Optimizer& optimizer);

/// Calls `refuse_momentum`, which throws OptionError, if the optimizer has no momentum.
void set_momentum(torch::optim::Optimizer& optimizer, size_t group, double momentum);
[[noreturn]] void refuse_momentum();

/// Calls `visit` with `object` as whichever of the types it is. Returns false if it is none.
template <class... Types>
bool visit_as(auto& object, const auto& visit) {
  const auto attempt = [&](auto* typed) {
    if (typed != nullptr) visit(*typed);
    return typed != nullptr;
  };
  return (attempt(dynamic_cast<Types*>(&object)) || ...);
}

}  // namespace fulmen::detail
