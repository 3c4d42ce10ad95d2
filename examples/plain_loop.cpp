// One LibTorch loop, twice: plain_loop.cpp is in float32, and amp_loop.cpp, which differs in five
// lines, is in mixed precision.
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(8, 64), torch::nn::Tanh(),
                              torch::nn::Linear(64, 1));
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-2));

  double last_loss = 0;
  for (int step = 0; step < 300; ++step) {
    const auto x = torch::randn({64, 8});
    const auto y = x.sin().mean(1, /*keepdim=*/true);
    optimizer.zero_grad();
    const auto loss = torch::mse_loss(model->forward(x), y);
    loss.backward();
    torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
    optimizer.step();
    last_loss = loss.item<double>();
  }
  std::cout << "loss " << std::fixed << last_loss << '\n';
}
