// The unscale, the clip and the update alone, in three ways, on gradients that are scaled by 65536
// and need the clip.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/optim/adam_8bit.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/step/step.h>
#include <torch/nn/module.h>

#include "cases.h"

namespace fulmen::bench {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr double kScale = 65536;
constexpr int kUntimedUpdates = 2;
constexpr int kTimedUpdates = 7;

struct Problem {
  Problem(int64_t tensors, int64_t size, at::ScalarType type)
      : scaled(at::linspace(-kScale, kScale, size)) {
    for (int64_t index = 0; index < tensors; ++index) {
      weights.push_back(at::ones({size}, type));
      gradients.push_back(at::empty({size}, type));
    }
  }

  Tensors zeros() const {
    Tensors all;
    for (const at::Tensor& weight : weights) all.push_back(at::zeros_like(weight));
    return all;
  }

  // Prints the median, and a weight and a treated gradient by which to check that the ways agree.
  void time(const std::function<void()>& prepare, const std::function<void()>& update) const {
    std::vector<double> times;
    for (int count = -kUntimedUpdates; count < kTimedUpdates; ++count) {
      prepare();
      for (const at::Tensor& gradient : gradients) gradient.copy_(scaled);
      const Clock::time_point start = Clock::now();
      update();
      if (count >= 0) times.push_back(seconds_since(start));
    }
    std::ranges::sort(times);
    fmt::print("{{\"seconds\": {}, \"weight\": {}, \"gradient\": {}}}\n", times[times.size() / 2],
               weights.back()[0].item<double>(), gradients.back()[0].item<double>());
  }

  at::Tensor scaled;
  Tensors weights;
  Tensors gradients;
};

// The calls that a Trainer makes, in 16-mixed or bf16-true, with gradient_clip_val.
template <class Optimizer>
void time_fulmen(const Problem& problem) {
  torch::nn::Module model;
  for (size_t index = 0; index < problem.weights.size(); ++index)
    model.register_parameter(std::to_string(index), problem.weights[index]);
  Optimizer optimizer(problem.weights);
  const bool is_cast = problem.weights.front().scalar_type() == at::kBFloat16;
  const auto plugin = detail::make_precision_plugin(is_cast ? "bf16-true" : "16-mixed", {});
  detail::ErrorContext errors(detail::Group::alone());
  detail::ManagedModel managed;
  detail::OrderGuard guard(managed, errors);
  detail::PluginConnector precision(*plugin, managed, guard, errors);
  detail::StrategyConnector strategy(nullptr, detail::Group::alone(), managed, guard);
  detail::Backlog backlog(/*runs_ahead=*/false);
  detail::Window window(managed, precision, strategy, guard);
  detail::Step step(window, managed, precision, strategy, guard, backlog);
  managed.attach(model);
  precision.convert_module();
  managed.set_optimizers({&optimizer}, strategy.sharding(), {});
  managed.update(0).clip_options = {.threshold = 1};
  const auto put_gradients_in_place = [&] {
    window.backward(problem.weights.front()[0], /*weight=*/1, {});
    for (size_t index = 0; index < problem.weights.size(); ++index)
      problem.weights[index].mutable_grad() = problem.gradients[index];
    window.watch_gradients(/*for_hook=*/false);
  };
  problem.time(put_gradients_in_place, [&] {
    step.step_all({.keeps_gradients = true});
    step.end([](const detail::Step::Outcomes& /*outcomes*/) {});
  });
}

// The clip rides along in the optimizer's `grad_scale`. So can the unscale, if the check for
// overflow is left to the norm of the scaled gradients.
template <bool unscales_first>
void time_aten(const Problem& problem) {
  const Tensors means = problem.zeros();
  const Tensors squares = problem.zeros();
  const at::Tensor step = at::zeros({});
  const Tensors steps(problem.weights.size(), step);
  problem.time([] {},
               [&] {
                 at::Tensor overflowed = at::zeros({});
                 if (unscales_first)
                   at::_amp_foreach_non_finite_check_and_unscale_(problem.gradients, overflowed,
                                                                  at::full({}, 1 / kScale));
                 const double scale = unscales_first ? 1 : kScale;
                 const at::Tensor norm =
                     at::stack(at::_foreach_norm(problem.gradients)).norm() / scale;
                 overflowed.add_(norm.isfinite().logical_not());
                 step.add_(1);
                 at::_fused_adamw_(problem.weights, problem.gradients, means, squares, {}, steps,
                                   1e-3, 0.9, 0.999, 1e-2, 1e-8, false, false,
                                   norm.add(1e-6).clamp_min(1) * scale, overflowed);
               });
}

// Reads the gradients; then reads and writes them, the weights and both averages.
void time_bytes(const Problem& problem) {
  const Tensors means = problem.zeros();
  const Tensors squares = problem.zeros();
  const int64_t size = problem.scaled.numel();
  const auto for_each_tensor = [&](const auto& work) {
    at::parallel_for(0, std::ssize(means), 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) work(index);
    });
  };
  const auto words = [](const at::Tensor& tensor) {
    return static_cast<uint32_t*>(tensor.data_ptr());
  };
  std::vector<uint32_t> sums(means.size());
  problem.time(
      [] {},
      [&] {
        for_each_tensor([&](int64_t index) {
          sums[index] = detail::vectorized([size, g = words(problem.gradients[index])] {
            uint32_t sum = 0;
            for (int64_t i = 0; i < size; ++i) sum += g[i];
            return sum;
          });
        });
        for_each_tensor([&](int64_t index) {
          detail::vectorized([size, mask = sums[index] | 1U, g = words(problem.gradients[index]),
                              w = words(problem.weights[index]), m = words(means[index]),
                              v = words(squares[index])] {
#pragma omp simd
            for (int64_t i = 0; i < size; ++i) {
              g[i] ^= mask;
              w[i] ^= mask & 1U;
              m[i] ^= mask;
              v[i] ^= mask;
            }
          });
        });
      });
}

}  // namespace

void time_update(const std::string& way, int64_t tensors, int64_t size) {
  const std::map<std::string, void (*)(const Problem&)> ways = {{"fulmen", time_fulmen<AdamW>},
                                                                {"8bit", time_fulmen<AdamW8bit>},
                                                                {"aten", time_aten<true>},
                                                                {"aten_2", time_aten<false>},
                                                                {"bytes", time_bytes}};
  const bool is_cast = way.starts_with("bf16_");
  ways.at(is_cast ? way.substr(5)
                  : way)(Problem(tensors, size, is_cast ? at::kBFloat16 : at::kFloat));
}

}  // namespace fulmen::bench
