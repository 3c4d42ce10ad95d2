// Small changes survive in bfloat16 weights and in 8-bit state.
#include <ATen/Parallel.h>
#include <fulmen/optim/quantized_state.h>
#include <fulmen/precision/stochastic_rounding.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "support/optimizers.h"
#include "support/ranks.h"
#include "support/step_waits.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Weights at 1, each with a gradient of 1 at a rate far below bfloat16's step of 2^-8.
at::Tensor after_small_updates(const MakeOptimizer& make, TrainerOptions options = {},
                               const std::shared_ptr<Spy>& spy = nullptr) {
  Probe probe(100'000);
  probe.w.data().fill_(1);
  probe.optimizers = [&] { return make(probe.parameters()); };
  options.precision = "bf16-true";
  fit(probe, gradients_of(std::vector(40, 1.0)), options, spy);
  return probe.w.detach().cpu().to(at::kDouble);
}

TEST(StochasticRounding, KeepsSmallUpdatesByDefault) {
  const MakeOptimizer stock = [](const Tensors& weights) {
    return std::make_unique<torch::optim::SGD>(weights, 1e-4);
  };
  for (const MakeOptimizer& make :
       {maker<SGD>({.lr = 1e-4}), maker<AdamW>({.lr = 1e-4, .weight_decay = 0}),
        maker<AdamW8bit>({.lr = 1e-4, .weight_decay = 0}), stock}) {
    EXPECT_NEAR(after_small_updates(make).mean().item<double>(), 1 - 40e-4, 1e-4);
    EXPECT_EQ(
        after_small_updates(make, {.amp = {.stochastic_rounding = false}}).min().item<double>(), 1);
  }
}

TEST(StochasticRounding, DependsNeitherOnThreadsNorOnWhoLooks) {
  const int threads = at::get_num_threads();
  const auto put_back = c10::make_scope_exit([=] { at::set_num_threads(threads); });
  for (const MakeOptimizer& make : {maker<AdamW>({.lr = 1e-4}), maker<AdamW8bit>({.lr = 1e-4})}) {
    at::set_num_threads(1);
    const at::Tensor alone = after_small_updates(make);
    at::set_num_threads(3);
    EXPECT_TRUE(after_small_updates(make).equal(alone));
    EXPECT_TRUE(after_small_updates(make, {}, std::make_shared<Spy>()).equal(alone));
  }
}

TEST(EightBitCodes, AreUnbiasedAndTheSameInBothForms) {
  using detail::Code;
  seed_everything(1);
  constexpr int64_t kCount = 70'001;
  for (const Code code : {Code::with_sign, Code::positive}) {
    at::Tensor values = at::rand({kCount}).mul(-10).exp2() * 3e-7;
    if (code == Code::with_sign) values *= at::randn({kCount}).sign();
    const at::Tensor codes = at::empty({kCount}, at::kByte);
    const at::Tensor exponents = detail::exponents_for(codes);
    const auto expect_close = [&] {
      const at::Tensor found = at::empty({kCount});
      detail::decode(code, codes.data_ptr<uint8_t>(), exponents.data_ptr<uint8_t>(),
                     found.data_ptr<float>(), kCount);
      EXPECT_TRUE(found.equal(detail::decoded(code, codes, exponents)));
      EXPECT_LE((found / values - 1).abs().max().item<double>(), 1.0 / 8);
      EXPECT_NEAR((found / values).mean().item<double>(), 1, 1e-3);
    };
    const at::Tensor noise = detail::rounding_noise({{kCount, /*seed=*/4}}, c10::kCPU);
    EXPECT_EQ(static_cast<uint32_t>(noise[77].item<int32_t>()), detail::rounding_noise(4, 77));
    detail::encode(code, values, codes, exponents, noise);
    expect_close();
    const at::Tensor first_codes = codes.clone();
    detail::encode(code, values.data_ptr<float>(), static_cast<const uint32_t*>(noise.data_ptr()),
                   codes.zero_().data_ptr<uint8_t>(), exponents.zero_().data_ptr<uint8_t>(),
                   kCount);
    EXPECT_TRUE(codes.equal(first_codes));
  }
}

TEST(EightBitAdamW, MovesAsLibTorchsAdamWDoes) {
  const c10::Device device(test_accelerator());
  seed_everything(2);
  const std::vector<at::Tensor> starts = {
      at::randn({70'001}), at::randn({9}), at::randn({5000}, at::kDouble),
      at::randn({16, 16, 5, 5}).contiguous(at::MemoryFormat::ChannelsLast)};
  for (const bool has_other_layout : {false, true}) {
    Tensors ours;
    Tensors theirs;
    for (const at::Tensor& start : starts) {
      ours.push_back(start.clone().to(device).requires_grad_());
      theirs.push_back(start.clone().requires_grad_());
    }
    AdamW8bit optimizer(ours, {.lr = 0.01, .amsgrad = has_other_layout});
    torch::optim::AdamW reference(theirs,
                                  torch::optim::AdamWOptions(0.01).amsgrad(has_other_layout));
    for (int step = 0; step < 50; ++step) {
      for (size_t index = 0; index < starts.size(); ++index) {
        at::Tensor gradient = at::randn_like(starts[index]).add_(starts[index]).mul_(1e-3);
        if (has_other_layout) gradient = gradient.contiguous();
        ours[index].mutable_grad() = gradient.clone().to(device);
        theirs[index].mutable_grad() = gradient;
      }
      optimizer.step();
      reference.step();
    }
    for (size_t index = 0; index < starts.size(); ++index) {
      const auto moved = (theirs[index] - starts[index]).norm().item<double>();
      EXPECT_LT((ours[index].cpu() - theirs[index]).norm().item<double>(), 0.06 * moved) << index;
    }
    const State state = static_cast<const PerParameterState&>(optimizer).state_of(ours[0]);
    EXPECT_EQ(state.tensor("exp_avg").nbytes() + state.tensor("exp_avg_sq").nbytes(), 2 * 70'001);
  }
}

// A large tensor and a small one, and one batch whose step is skipped.
at::Tensor after_8_bit_fit(TrainerOptions options, const fs::path& root, int64_t steps) {
  Probe probe(9000);
  const at::Tensor small = probe.register_parameter("small", at::zeros({3}));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    const at::Tensor goal = at::linspace(-1, 1, 9000, at::device(probe.w.device()));
    return (probe.w - goal * batch["g"].mean()).square().mean() + (small - 1).square().sum();
  };
  probe.optimizers = [&] {
    return std::make_unique<AdamW8bit>(probe.parameters(), AdamWOptions{.lr = 0.05});
  };
  options.max_steps = steps;
  options.amp.init_scale = 256;
  options = quiet(options);
  options.enable_checkpointing = true;
  options.default_root_dir = root;
  stderr_of([&] {
    Trainer(options).fit(probe, gradients_of({1, 2, kNan, 1, 3, 1, 2, 1, 1, 2, 1, 1}), {},
                         {.ckpt_path = "last"});
  });
  return at::cat({probe.w, small}).detach().cpu();
}

using EightBitResume = InEveryPrecision;
INSTANTIATE_TEST_SUITE_P(In, EightBitResume, testing::ValuesIn(precisions()));

TEST_P(EightBitResume, IsExact) {
  const TempDir folder;
  const TrainerOptions options{.precision = GetParam()};
  after_8_bit_fit(options, folder / "resumed", 4);
  const at::Tensor straight = after_8_bit_fit(options, folder / "straight", 9);
  EXPECT_TRUE(after_8_bit_fit(options, folder / "resumed", 9).equal(straight));
  EXPECT_NEAR(straight[0].item<double>(), -0.38, 0.05);
}

using EightBitOnRanks = OnRanks;

TEST_F(EightBitOnRanks, ResumesUnderZeroAndMovesAsUnderDdp) {
  if (!is_rank_of(2)) return;
  for (const std::string precision : {"bf16-true", "O2"}) {
    TrainerOptions zero{.precision = precision};
    zero.strategy.name = "zero";
    after_8_bit_fit(zero, folder() / precision / "resumed", 3);
    const at::Tensor resumed = after_8_bit_fit(zero, folder() / precision / "resumed", 6);
    EXPECT_TRUE(resumed.equal(after_8_bit_fit(zero, folder() / precision / "straight", 6)));
    EXPECT_TRUE(
        resumed.equal(after_8_bit_fit({.precision = precision}, folder() / precision / "ddp", 6)));
  }
}

TEST(WaitsOnDevice, NoneForEightBitState) {
  if (test_accelerator() == "cpu") GTEST_SKIP() << "There is no GPU.";
  after_small_updates(maker<AdamW8bit>({}), {.callbacks = {std::make_shared<StepWaits>()}});
  EXPECT_TRUE(waits_in_each_step(0));
}

}  // namespace
}  // namespace fulmen::test
