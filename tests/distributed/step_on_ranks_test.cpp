#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/lbfgs.h>

#include "support/ranks.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class StepOnRanks : public OnRanks {
 protected:
  void weigh_by_rows() {
    probe.step = [this](const Batch& batch, int64_t /*index*/) {
      return Loss((batch["g"].mean() * probe.w).sum(), batch.size());
    };
  }
  double weight() const { return probe.w.item<double>(); }
  std::vector<StepOutcome::Kind> kinds() const {
    std::vector<StepOutcome::Kind> all;
    all.reserve(spy->outcomes.size());
    for (const StepOutcome& outcome : spy->outcomes) all.push_back(outcome.kind);
    return all;
  }

  Probe probe;
  std::shared_ptr<Spy> spy = std::make_shared<Spy>();
};

constexpr auto kApplied = StepOutcome::Kind::applied;

TEST_F(StepOnRanks, AnOverflowOnOneRankSkipsTheStepAndLowersTheScaleOnAll) {
  if (!is_rank_of(2)) return;
  fit(probe, gradients_of({1, 3, 1, kNan, 5, 7}), {.precision = "16-mixed"}, spy);
  EXPECT_THAT(kinds(), ElementsAre(kApplied, StepOutcome::Kind::non_finite, kApplied));
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(65536, 65536, 32768));
  EXPECT_EQ(weight(), -8);
}

TEST_F(StepOnRanks, AVetoOnOneRankHoldsForAll) {
  if (!is_rank_of(2)) return;
  spy->before_step = [&](Gradients& gradients) {
    if (rank() == 1 && spy->outcomes.size() == 1) gradients.skip_step("spike");
  };
  fit(probe, gradients_of({1, 3, 100, 100, 5, 7}), {.precision = "16-mixed"}, spy);
  EXPECT_THAT(kinds(), ElementsAre(kApplied, StepOutcome::Kind::vetoed, kApplied));
  EXPECT_EQ(spy->outcomes.at(1).reason, "spike (on rank 1)");
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), Each(65536));
  EXPECT_EQ(weight(), -8);
}

TEST_F(StepOnRanks, ACallbackThatOnlyOneRankHasCanVeto) {
  if (!is_rank_of(2)) return;
  spy->before_step = [](Gradients& gradients) { gradients.skip_step("never"); };
  fit(probe, gradients_of({1, 3}), {}, rank() == 0 ? spy : nullptr);
  EXPECT_EQ(weight(), 0);
}

TEST_F(StepOnRanks, ABatchPassedOverOnOneRankLeavesTheOthersGradient) {
  if (!is_rank_of(2)) return;
  probe.step = [&](const Batch& batch, int64_t index) {
    if (index == rank() || index == 2) return Loss();
    return Loss((batch["g"].mean() * probe.w).sum());
  };
  fit(probe, gradients_of({100, 3, 5, 100, 100, 100, 1, 3}), {.precision = "16-mixed"}, spy);
  EXPECT_THAT(spy->each(&StepOutcome::grad_norm), ElementsAre(3, 5, 0, 2));
  EXPECT_THAT(kinds(), ElementsAre(kApplied, kApplied, StepOutcome::Kind::vetoed, kApplied));
  EXPECT_EQ(weight(), -10);
}

TEST_F(StepOnRanks, TheClipUsesTheNormOfTheReducedGradientInEveryPrecision) {
  if (!is_rank_of(2)) return;
  for (const std::string& precision : precisions()) {
    Probe fresh;
    // Clipped apart, 9 and -1 would cancel.
    const Metrics metrics =
        fit(fresh, gradients_of({9, -1}),
            {.precision = precision, .amp = {.init_scale = 256}, .gradient_clip_val = 0.5});
    EXPECT_NEAR(metrics.at("grad_norm"), 4, 1e-6) << precision;
    EXPECT_NEAR(fresh.w.item<double>(), -0.5, 1e-6) << precision;
  }
}

TEST_F(StepOnRanks, UnevenDataGivesTheMeanOverItsSamples) {
  if (!is_rank_of(3)) return;
  weigh_by_rows();
  // Windows of 12 and 7 samples; in the last batch, two ranks have none.
  std::vector<double> values(19);
  std::iota(values.begin(), values.end(), 1);
  fit(probe, gradients_of(values, 2), {.precision = "16-mixed", .accumulate_grad_batches = 2}, spy);
  EXPECT_THAT(spy->each(&StepOutcome::grad_norm),
              ElementsAre(DoubleNear(6.5, 1e-5), DoubleNear(16, 1e-5)));
}

TEST_F(StepOnRanks, WeightsThatDifferGreatlyBetweenRanksCountInProportion) {
  if (!is_rank_of(2)) return;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss((batch["g"].mean() * probe.w).sum(), rank() == 0 ? 1 : 9999);
  };
  fit(probe, gradients_of({1000, 0.25}), {.precision = "O2", .amp = {.init_scale = 16}}, spy);
  EXPECT_NEAR(spy->outcomes.at(0).grad_norm, 0.349975, 1e-6);
}

TEST_F(StepOnRanks, UnusedParametersNeitherHangNorDecay) {
  if (!is_rank_of(2)) return;
  const at::Tensor on_one = probe.register_parameter("on_one", at::zeros({1}));
  const at::Tensor on_none = probe.register_parameter("on_none", at::ones({1}));
  probe.step = [&](const Batch& batch, int64_t index) {
    return Loss((batch["g"] * (index == rank() ? probe.w + on_one : probe.w)).sum());
  };
  probe.optimizers = [&] {
    return std::make_unique<SGD>(
        std::vector<ParameterGroup>{{{probe.w, on_one}},
                                    {.parameters = {on_none}, .weight_decay = 0.5}},
        SGDOptions{.lr = 1});
  };
  fit(probe, gradients_of({2, 4, 6, 8}), {.strategy = {.bucket_cap_mb = 1e-6}});
  EXPECT_EQ(weight(), -10);
  EXPECT_EQ(on_one.item<double>(), -5);
  EXPECT_EQ(on_none.item<double>(), 1);
}

TEST_F(StepOnRanks, SparseGradientsAreSummed) {
  if (!is_rank_of(2)) return;
  const at::Tensor table = probe.register_parameter("table", at::zeros({3, 2}));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss(at::embedding(table, batch["g"].to(at::kLong), -1, false, /*sparse=*/true).sum());
  };
  fit(probe, gradients_of({0, 2}), {.precision = "16-mixed"});
  EXPECT_TRUE(table.select(1, 0).equal(at::tensor({-0.5F, 0.0F, -0.5F}))) << table;
}

// Calls a function in the middle of the backward pass.
struct Midway : torch::autograd::Function<Midway> {
  inline static std::function<void()> call;
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x.clone();
  }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd sets the signature.
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* /*context*/,
                                               torch::autograd::tensor_list upstream) {
    call();
    return upstream;
  }
};

// The sum, with a backward pass that starts late enough for the ranks to have agreed on the
// buckets.
at::Tensor slowly(const at::Tensor& values) {
  at::Tensor sum = values.sum();
  sum.register_hook(
      [](const at::Tensor& /*gradient*/) { std::this_thread::sleep_for(std::chrono::seconds(1)); });
  return sum;
}

TEST_F(StepOnRanks, BucketsLeaveWhileBackwardRunsAndOnlyInTheWindowsLastBatch) {
  if (!is_rank_of(2)) return;
  const at::Tensor last = probe.register_parameter("last", at::ones({1}));
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return Loss(slowly(Midway::apply(probe.w) * last));
  };
  static std::atomic<int> sums = 0;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()) == "gloo:all_reduce") ++sums;
        return nullptr;
      }));
  std::vector<int> sums_midway;
  Midway::call = [&] {
    // Gloo starts on a thread of its own.
    for (int tries = 0; sums_midway.size() == 2 && sums == 0 && tries < 1000; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    sums_midway.push_back(sums);
  };
  fit(probe, gradients_of({1, 1, 1, 1, 1, 1}),
      {.strategy = {.bucket_cap_mb = 1e-6}, .accumulate_grad_batches = 3});
  at::removeCallback(handle);
  EXPECT_THAT(sums_midway, ElementsAre(0, 0, 1));
  EXPECT_EQ(sums, 2);
}

TEST_F(StepOnRanks, AGradientThatGrowsAfterItsBucketHasLeftIsSentAgain) {
  if (!is_rank_of(2)) return;
  const at::Tensor last = probe.register_parameter("last", at::ones({1}));
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return Loss(slowly(Midway::apply(probe.w) * last));
  };
  Midway::call = [&] {
    const c10::AutoGradMode with_grad(true);
    if (rank() == 1) last.mul(3).sum().backward();
  };
  fit(probe, gradients_of({1, 1}), {.strategy = {.bucket_cap_mb = 1e-6}});
  EXPECT_EQ(last.item<double>(), -2);
}

TEST_F(StepOnRanks, CompressionSendsSixteenBits) {
  if (!is_rank_of(2)) return;
  const std::map<std::string, at::ScalarType> hooks = {{"fp16_compress_hook", at::kHalf},
                                                       {"bf16_compress_hook", at::kBFloat16}};
  for (const auto& [hook, type] : hooks) {
    Probe fresh;
    fit(fresh, gradients_of({0.1234567, 0.1234567}), {.strategy = {.ddp_comm_hook = hook}});
    EXPECT_EQ(fresh.moved(), at::tensor(0.1234567F).to(type).item<double>()) << hook;
  }
}

TEST_F(StepOnRanks, WhatHooksDoToOneRanksGradientsCannotSplitTheWeights) {
  if (!is_rank_of(2)) return;
  spy->after_backward = [&](Context& /*context*/) { probe.w.grad().mul_(rank() == 0 ? 3 : 1); };
  spy->before_step = [&](Gradients& /*gradients*/) { probe.w.grad().add_(rank() * 10); };
  fit(probe, gradients_of({2, 4}), {}, spy);
  EXPECT_EQ(weight(), -10);
}

TEST_F(StepOnRanks, WeightsAndBuffersStartEqualAndBuffersStaySo) {
  if (!is_rank_of(2)) return;
  probe.w.detach().fill_(rank() + 1.0001);
  probe.register_buffer("positions", at::arange(3).add(rank()).expand({2, 3}));
  const auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(1));
  probe.step = [&, layer = norm](const Batch& batch, int64_t /*index*/) {
    return Loss(layer->forward(batch["g"].unsqueeze(1)).sum() * 0 + probe.w.sum() * 0);
  };
  fit(probe, gradients_of({10, 70, 30, 90}, 2), {.precision = "O2"});
  EXPECT_EQ(probe.w.item<float>(), 1.0001F);
  EXPECT_EQ(probe.named_buffers()["positions"].sum().item<int64_t>(), 6);
  EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 2);
}

TEST_F(StepOnRanks, ModelsThatDifferAreRefused) {
  if (!is_rank_of(2)) return;
  Probe other(rank() + 1);
  EXPECT_THAT([&] { fit(other, gradients_of({1, 1}), {}); },
              testing::ThrowsMessage<Error>(HasSubstr("Build the same model on every rank")));
}

TEST_F(StepOnRanks, LbfgsSeesTheLossOfAllRanks) {
  if (!is_rank_of(2)) return;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss((probe.w - batch["g"]).square().mean(), batch.size());
  };
  probe.optimizers = [&] {
    return std::make_unique<torch::optim::LBFGS>(
        probe.parameters(), torch::optim::LBFGSOptions().line_search_fn("strong_wolfe"));
  };
  fit(probe, gradients_of({1, 2, 9}), {.accumulate_grad_batches = 2});
  EXPECT_NEAR(weight(), 4, 1e-4);
}

struct TwoManualSteps : ManualModule {
  void manual_step(const Batch& batch, int64_t /*index*/,
                   ManualOptimization& optimization) override {
    for (const size_t index : {0, 1}) {
      optimization.manual_backward((batch["g"].mean() * weights[index]).sum(), index);
      optimization.step(index);
    }
    log("g", batch["g"].mean(), {.on_step = false, .on_epoch = true});
  }
  Optimizers configure_optimizers() override {
    Optimizers all;
    for (const at::Tensor& weight : weights)
      all.add({std::make_unique<SGD>(std::vector{weight}, SGDOptions{.lr = 1})});
    return all;
  }
  std::vector<at::Tensor> weights = {register_parameter("a", at::zeros({1})),
                                     register_parameter("b", at::zeros({1}))};
};

TEST_F(StepOnRanks, ManualOptimizationIsExactOnUnevenData) {
  if (!is_rank_of(2)) return;
  TwoManualSteps module;
  const Metrics metrics = fit(module, gradients_of({1, 2, 3, 4, 10}, 2), {.precision = "16-mixed"});
  for (const at::Tensor& weight : module.weights) EXPECT_EQ(weight.item<double>(), -12.5);
  EXPECT_EQ(metrics.at("g"), 4);
}

}  // namespace
}  // namespace fulmen::test
