#pragma once

#include <torch/nn/modules/batchnorm.h>

namespace fulmen::detail {

/// Calls `visit` with each batch norm in `module`, itself included, as its own type.
void for_each_batch_norm(torch::nn::Module& module, const auto& visit) {
  if (auto* norm = module.as<torch::nn::BatchNorm1dImpl>()) visit(*norm);
  if (auto* norm = module.as<torch::nn::BatchNorm2dImpl>()) visit(*norm);
  if (auto* norm = module.as<torch::nn::BatchNorm3dImpl>()) visit(*norm);
  for (const auto& child : module.children()) for_each_batch_norm(*child, visit);
}

}  // namespace fulmen::detail
