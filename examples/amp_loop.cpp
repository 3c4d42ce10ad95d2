// One LibTorch loop, twice: plain_loop.cpp is in float32, and amp_loop.cpp, which differs in five
// lines, is in mixed precision.
#include <fulmen/plugins/native_amp.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(8, 64), torch::nn::Tanh(),
                              torch::nn::Linear(64, 1));
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-2));
  fulmen::NativeAmp amp(*model, optimizer);

  double last_loss = 0;
  for (int step = 0; step < 300; ++step) {
    const auto x = torch::randn({64, 8});
    const auto y = x.sin().mean(1, /*keepdim=*/true);
    optimizer.zero_grad();
    const auto loss = amp.forward([&] { return torch::mse_loss(model->forward(x), y); });
    amp.backward(loss);
    amp.step([](fulmen::Gradients& gradients) { gradients.clip_by_norm(1.0); });
    last_loss = loss.item<double>();
  }
  std::cout << "loss " << std::fixed << last_loss << '\n';
}
