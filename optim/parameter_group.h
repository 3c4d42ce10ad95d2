#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

namespace fulmen {

/// Parameters that share settings. What is left unset comes from the optimizer's options.
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  std::optional<double> lr;
  std::optional<double> weight_decay;
};

/// The present settings of one of an optimizer's groups.
struct GroupSettings {
  double lr = 0;
  /// Momentum, or Adam's first beta. Unset when the optimizer has neither.
  std::optional<double> momentum;
  std::optional<double> weight_decay;
  /// Empty, unless `Context::add_group` has made the group.
  std::string name;
};

}  // namespace fulmen
