#include <fulmen/models/gpt.h>
#include <fulmen/models/resnet.h>
#include <fulmen/precision/autocast.h>

#include "support/kernels.h"

// In float64 the models use LibTorch's own operations throughout, and so check our kernels.
namespace fulmen::test {
namespace {

void perturb_and_convert(const torch::nn::Module& model, at::ScalarType type) {
  // Far from their first values, with which attention is nearly even and GELU nearly straight.
  for (const at::Tensor& weight : model.parameters())
    weight.detach().add_(at::randn(weight.sizes()), 0.3);
  for (const at::Tensor& tensor : model.buffers()) {
    if (tensor.is_floating_point()) tensor.set_data(tensor.to(type));
  }
  for (const at::Tensor& weight : model.parameters()) weight.set_data(weight.detach().to(type));
}

template <class Model>
void expect_as_in_float64(const typename Model::Options& options, const at::Tensor& input,
                          std::optional<at::ScalarType> autocast, double gradient_tolerance,
                          int order = 1) {
  std::vector<std::map<std::string, at::Tensor>> results;
  for (const auto type : {at::kFloat, at::kDouble}) {
    seed_everything(0);
    Model model(options);
    perturb_and_convert(model, type);
    auto& result = results.emplace_back();
    in_a_step([&] {
      const AutocastGuard guard(c10::kCPU, type == at::kFloat ? autocast : std::nullopt);
      result["output"] = model.forward(input.is_floating_point() ? input.to(type) : input);
      at::Tensor loss = (result["output"] * at::randn(result["output"].sizes())).sum();
      if (order == 2) {
        loss = torch::autograd::grad({loss}, {model.parameters().front()}, {}, {}, true)[0];
        loss = loss.square().sum();
      }
      loss.backward();
    });
    for (const auto& item : model.named_parameters()) {
      if (item->grad().defined()) result[item.key()] = item->grad();
    }
    for (const auto& item : model.named_buffers()) result[item.key()] = item.value();
  }
  for (const auto& [name, wanted] : results.back()) {
    const at::Tensor error = results.front().at(name).to(at::kDouble) - wanted;
    const bool is_gradient = name.ends_with("weight") || name.ends_with("bias");
    const double tolerance = is_gradient ? gradient_tolerance : (autocast ? 2e-2 : 2e-5);
    EXPECT_LE(error.norm().template item<double>(),
              tolerance * wanted.to(at::kDouble).norm().template item<double>() + 1e-5)
        << name << input.sizes();
  }
}

TEST(FusedOperations, GiveGptTheNumbersOfLibTorchs) {
  for (const int64_t length : {1, 5, 16, 17, 64, 70}) {
    for (const auto& [width, activation] : {std::pair(18, "gelu"), std::pair(96, "gelu_new")}) {
      const GptOptions options{
          .block_size = 70, .n_layer = 1, .n_head = 3, .n_embd = width, .activation = activation};
      const at::Tensor tokens = at::arange(3 * length).mul(37).remainder(256).view({3, length});
      expect_as_in_float64<Gpt>(options, tokens, std::nullopt, 2e-5);
      expect_as_in_float64<Gpt>(options, tokens, at::kHalf, 0.1);
    }
  }
}

TEST(FusedOperations, GiveResNetTheNumbersOfLibTorchs) {
  seed_everything(1);
  const at::Tensor images = at::randn({5, 1, 23, 23}) + 3;
  for (const int64_t width : {2, 5}) {
    for (const int order : {1, 2}) {
      expect_as_in_float64<ResNet>({.depth = 8, .width = width},
                                   images.slice(2, 0, 6).slice(3, 0, 7), std::nullopt, 1e-4, order);
    }
  }
  // Among this many values, or in 16 bits, rounding moves some across ReLU's kink. In float16,
  // LibTorch's own gradients are off by up to 0.14 on such a model.
  expect_as_in_float64<ResNet>({.depth = 8}, images, std::nullopt, 0.03);
  expect_as_in_float64<ResNet>({.depth = 8}, images, at::kHalf, 0.3);
}

TEST(FusedOperations, PassAnOverflowOn) {
  Gpt gpt({.n_layer = 1, .n_embd = 16});
  gpt.named_parameters()["h.0.attn.c_attn.bias"].detach()[0] = HUGE_VAL;
  ResNet resnet({.depth = 8});
  in_a_step([&] {
    EXPECT_TRUE(gpt.forward(at::arange(20).view({1, 20})).isnan().all().item<bool>());
    EXPECT_TRUE(resnet.forward(at::full({2, 1, 4, 4}, kNan)).isnan().all().item<bool>());
  });
}

}  // namespace
}  // namespace fulmen::test
