#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace fulmen::detail {

struct NamedParameter {
  /// A tensor that only an optimizer holds has no name of its own, and goes by its position.
  bool is_outside_model() const { return name.starts_with('#'); }

  std::string name;
  at::Tensor tensor;
};

/// The gradients that exist at present; of a sparse one, its stored values.
std::vector<at::Tensor> gradient_values(const std::vector<NamedParameter>& parameters);
std::vector<at::Tensor> tensors_of(const std::vector<NamedParameter>& parameters);

}  // namespace fulmen::detail
