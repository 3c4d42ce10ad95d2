#include <ATen/Parallel.h>
#include <torch/optim/sgd.h>

#include "support/optimizers.h"
#include "support/training.h"

// CMake runs these once more on each narrower instruction set.
namespace fulmen::test {
namespace {

// The same values with gaps between them, which only ATen's operations take.
at::Tensor with_gaps(const at::Tensor& tensor) {
  return at::stack({tensor.flatten(), tensor.flatten()}, 1).select(1, 0);
}

TEST(Kernels, UpdateAsAtenDoes) {
  for (const MakeOptimizer& make : every_rule()) {
    const Tensors flat = awkward_tensors(0);
    Tensors gapped;
    for (const at::Tensor& weight : flat) gapped.push_back(with_gaps(weight));
    const auto kernel = make(flat);
    const auto aten = make(gapped);
    for (uint64_t step = 1; step <= 4; ++step) {
      const Tensors gradients = awkward_tensors(step);
      for (size_t index = 0; index < flat.size(); ++index) {
        flat[index].mutable_grad() = gradients[index];
        gapped[index].mutable_grad() = with_gaps(gradients[index]);
      }
      kernel->step();
      aten->step();
    }
    for (size_t index = 0; index < flat.size(); ++index)
      EXPECT_TRUE(at::allclose(flat[index].flatten(), gapped[index], 1e-5, 2e-5))
          << flat[index].sizes();
  }
}

TEST(Kernels, ConvertEvery16BitValueAndRoundAsAtenDoes) {
  for (const auto type : {at::kHalf, at::kBFloat16}) {
    const at::Tensor start = at::arange(-32768, 32768, at::kInt).to(at::kShort).view(type);
    const at::Tensor weight = start.clone();
    // Halves of a neighbour's distance give ties, and subnormals stay what they are.
    weight.mutable_grad() = start.roll(3);
    SGD(Tensors{weight}, {.lr = 0.5}).step();
    const at::Tensor wanted = (start.to(at::kFloat) - weight.grad().to(at::kFloat) * 0.5).to(type);
    EXPECT_TRUE(at::allclose(weight, wanted, 0, 0, /*equal_nan=*/true)) << type;
  }
}

TEST(Kernels, StepViewsOfOneTensorInTurn) {
  const at::Tensor shared = at::zeros({1 << 20});
  const Tensors views = {shared.detach(), shared.detach()};
  for (const at::Tensor& view : views) view.mutable_grad() = at::ones_like(shared);
  SGD sgd(views, {.lr = 1});
  for (int step = 0; step < 10; ++step) sgd.step();
  EXPECT_TRUE(shared.eq(-20).all().item<bool>());
  EXPECT_GT(shared._version(), 0);
}

// Its gradients are `slopes`, times the batch.
struct Slopes : Module {
  Slopes() {
    for (const at::Tensor& weight : awkward_tensors(0))
      register_parameter(std::to_string(parameters().size()), weight);
  }
  Loss training_step(const Batch& batch, int64_t index) override {
    at::Tensor loss = at::zeros({});
    const Tensors weights = parameters();
    for (size_t at = 0; at < weights.size(); ++at)
      loss = loss + (weights[at] * slopes[at] * batch["g"][0].item()).sum();
    return {loss, index + 1};
  }

  Tensors slopes = awkward_tensors(1);
};

class KernelsUnderATrainer : public InEveryPrecision {
 protected:
  // The weights, and the gradients that the last step has left.
  static Tensors train(const MakeOptimizer& make, const TrainerOptions& options) {
    Slopes module;
    Trainer(quiet(tuned(options)))
        .fit(module, gradients_of({1, -2, 0.5}), {},
             {.optimizer = [&](const auto& /*groups*/) { return make(module.parameters()); }});
    Tensors all = module.parameters();
    for (const at::Tensor& weight : module.parameters()) all.push_back(weight.grad());
    return all;
  }
  static TrainerOptions clipping(const char* algorithm) {
    TrainerOptions options{.accumulate_grad_batches = 2,
                           .gradient_clip_val = 0.25,
                           .gradient_clip_algorithm = algorithm};
    options.amp.init_scale = 256;
    return options;
  }
  static void expect_same_weights(const Tensors& a, const Tensors& b) {
    for (size_t index = 0; index < a.size() / 2; ++index)
      EXPECT_TRUE(a[index].equal(b[index])) << a[index].sizes();
  }
};

INSTANTIATE_TEST_SUITE_P(Kernels, KernelsUnderATrainer, testing::ValuesIn(precisions()));

TEST_P(KernelsUnderATrainer, GiveTheSameBitsWhoeverLooksAndOnAnyThreads) {
  const int threads = at::get_num_threads();
  for (const MakeOptimizer& make : every_rule()) {
    TrainerOptions options = clipping("norm");
    const Tensors unseen = train(make, options);
    at::set_num_threads(threads == 3 ? 1 : 3);
    expect_same_weights(train(make, options), unseen);
    at::set_num_threads(threads);
    options.callbacks = {spy};
    expect_same_weights(train(make, options), unseen);
  }
}

TEST_P(KernelsUnderATrainer, ClipAsAtenDoesAndLeaveTheClippedGradients) {
  for (const char* algorithm : {"norm", "value"}) {
    const Tensors ours = train(maker<SGD>({.lr = 1}), clipping(algorithm));
    const Tensors stock = train(
        [](const Tensors& weights) { return std::make_unique<torch::optim::SGD>(weights, 1); },
        clipping(algorithm));
    const Tensors slopes = awkward_tensors(1);
    double squares = 0;
    for (const at::Tensor& slope : slopes) squares += slope.square().sum().item<double>();
    for (size_t index = 0; index < slopes.size(); ++index) {
      const at::Tensor wanted = algorithm[0] == 'n' ? slopes[index] * 0.25 / std::sqrt(squares)
                                                    : (slopes[index] * 0.5).clamp(-0.25, 0.25);
      EXPECT_TRUE(
          at::allclose(ours[slopes.size() + index].to(at::kFloat), wanted, 10 * rounding(), 1e-7))
          << algorithm << index;
      EXPECT_TRUE(at::allclose(ours[index], stock[index], 2 * rounding(), 2 * rounding()))
          << algorithm << index;
    }
  }
}

TEST_P(KernelsUnderATrainer, FindANanInTheLastElementOfAnyTensor) {
  for (size_t index = 2; index < Slopes().slopes.size(); ++index) {
    Slopes module;
    const at::Tensor& slope = module.slopes[index];
    slope.data_ptr<float>()[slope.numel() - 1] = std::numeric_limits<float>::quiet_NaN();
    const auto make = [&](const auto& groups) { return std::make_unique<AdamW>(groups); };
    EXPECT_THAT(stderr_of([&] {
                  Trainer(quiet(tuned(clipping("norm"))))
                      .fit(module, gradients_of({1}), {}, {.optimizer = make, .may_diverge = true});
                }),
                HasSubstr("the gradient of '" + std::to_string(index) + "' is not finite"));
    EXPECT_TRUE(at::allclose(module.parameters().back().to(at::kFloat), awkward_tensors(0).back(),
                             rounding(), 1e-7));
  }
}

TEST_P(KernelsUnderATrainer, UnscaleAGradientThatTwoParametersShareOnce) {
  Probe shared(4);
  const at::Tensor other = shared.register_parameter("other", at::zeros({4}));
  shared.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return ((shared.w.view({1, 4}) + other.view({1, 4})) * at::full({1, 4}, 0.25, other.options()))
        .sum();
  };
  fit(shared, gradients_of({1}), tuned());
  EXPECT_TRUE(shared.w.eq(-0.25).all().item<bool>() && other.equal(shared.w)) << shared.w << other;
}

TEST(Kernels, LeaveTrueGradientsThatFloat16CannotHold) {
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return probe.w.to(at::kFloat) * 0x1p-30;
  };
  fit(probe, gradients_of({1}), {.precision = "O2"});
  EXPECT_EQ(probe.w.grad().item<double>(), 0x1p-30);
}

TEST(Kernels, MeasureAndApplySubnormalGradients) {
  Probe probe(100);
  EXPECT_NEAR(fit(probe, gradients_of({1e-42}), {}).at("grad_norm") / 1e-41, 1, 1e-2);
  EXPECT_EQ(probe.w[99].item<float>(), -1e-42F);
}

}  // namespace
}  // namespace fulmen::test
