#pragma once

#include <fulmen/fulmen.h>

namespace fulmen::test {

using Tensors = std::vector<at::Tensor>;
using MakeOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(const Tensors&)>;

template <class Optimizer>
MakeOptimizer maker(const typename Optimizer::Options& options) {
  return
      [options](const Tensors& weights) { return std::make_unique<Optimizer>(weights, options); };
}

inline std::vector<MakeOptimizer> every_rule() {
  return {maker<SGD>({.lr = 0.1}),
          maker<SGD>({.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.1}),
          maker<SGD>({.lr = 0.1, .momentum = 0.9, .nesterov = true, .maximize = true}),
          maker<Adam>({.lr = 0.1, .eps = 1e-3, .weight_decay = 0.1}),
          maker<Adam>({.lr = 0.1, .betas = {0.3, 0.5}, .amsgrad = true, .maximize = true}),
          maker<AdamW>({.lr = 0.1, .weight_decay = 0.3}),
          maker<RMSprop>({.lr = 0.01}),
          maker<RMSprop>({.lr = 0.01, .eps = 1e-3, .weight_decay = 0.1, .centered = true}),
          maker<RMSprop>({.lr = 0.01, .momentum = 0.5, .maximize = true}),
          maker<RMSprop>({.lr = 0.01, .momentum = 0.5, .centered = true})};
}

/// Around the sizes of a vector, a block and a chunk; empty; unaligned; and in other layouts.
inline Tensors awkward_tensors(uint64_t seed) {
  seed_everything(seed);
  Tensors all = {at::randn({}), at::randn({0, 3}), at::randn({5, 3}).t(),
                 at::randn({1030}).slice(0, 1),
                 at::randn({2, 3, 5, 7}).contiguous(at::MemoryFormat::ChannelsLast)};
  for (const int64_t size : {1, 7, 33, 511, 513, 16385, 70001}) all.push_back(at::randn({size}));
  return all;
}

}  // namespace fulmen::test
