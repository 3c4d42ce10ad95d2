#include <fmt/format.h>
#include <fulmen/core/formats/safetensors.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include "cases.h"

namespace fulmen::bench {

void time_plain_mlp(const std::string& data, const std::string& weights, int64_t warm_up,
                    int64_t steps) {
  constexpr int64_t kBatchSize = 16;
  const State rows = read_safetensors(data);
  const at::Tensor& x = rows.tensor("x");
  const at::Tensor& y = rows.tensor("y");
  const State start = read_safetensors(weights);
  std::vector<at::Tensor> parameters;
  for (const char* name : {"0.weight", "0.bias", "1.weight", "1.bias"})
    parameters.push_back(start.part("layers").tensor(name).clone().requires_grad_());
  torch::optim::AdamW optimizer(parameters, 1e-3);

  Clock::time_point started;
  at::Tensor loss;
  for (int64_t step = 0; step < steps; ++step) {
    if (step == warm_up) started = Clock::now();
    const at::Tensor hidden =
        at::linear(x.narrow(0, step * kBatchSize, kBatchSize), parameters[0], parameters[1]).relu();
    loss = at::cross_entropy_loss(at::linear(hidden, parameters[2], parameters[3]),
                                  y.narrow(0, step * kBatchSize, kBatchSize));
    optimizer.zero_grad();
    loss.backward();
    torch::nn::utils::clip_grad_norm_(parameters, 1);
    optimizer.step();
  }
  fmt::print("{{\"seconds\": {}, \"loss\": {}}}\n",
             seconds_since(started) / static_cast<double>(steps - warm_up), loss.item<double>());
}

}  // namespace fulmen::bench
