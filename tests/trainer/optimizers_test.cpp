// Several optimizers, manual optimization, closures, and parameters that come and go.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/lbfgs.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

std::unique_ptr<SGD> sgd_on(const at::Tensor& weight) {
  return std::make_unique<SGD>(std::vector{weight}, SGDOptions{.lr = 1});
}

// Two weights at 0, each with an SGD of its own at a rate of 1.
template <class Base>
struct Twins : Base {
  Optimizers configure_optimizers() override {
    return Optimizers()
        .add({sgd_on(a)})
        .add({.optimizer = sgd_on(b), .gradient_clip_val = second_clip});
  }
  std::vector<double> weights() const { return {a.item<double>(), b.item<double>()}; }

  at::Tensor a = this->register_parameter("a", at::zeros({1}));
  at::Tensor b = this->register_parameter("b", at::zeros({1}));
  std::optional<double> second_clip;
};

struct AutomaticTwins : Twins<Module> {
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    return batch["g"] * a + 4 * b;
  }
};

struct ManualTwins : Twins<ManualModule> {
  void manual_step(const Batch& batch, int64_t index, ManualOptimization& optimization) override {
    step(batch["g"], index, optimization);
  }
  std::function<void(const at::Tensor&, int64_t, ManualOptimization&)> step;
};

class Several : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, Several, testing::ValuesIn(precisions()));

TEST_P(Several, EachClipCoversItsOwnOptimizerAtItsOwnThreshold) {
  AutomaticTwins twins;
  twins.second_clip = 2;
  std::vector<std::string> covered;
  spy->before_step = [&](Gradients& gradients) {
    for (const Gradient& gradient : gradients.entries())
      covered.push_back(gradient.name + std::to_string(gradients.optimizer_index()));
    if (gradients.optimizer_index() == 0) {
      EXPECT_EQ(twins.b.grad().item<double>(), 4);
    }
  };
  const Metrics metrics = fit(twins, gradients_of({3}), tuned({.gradient_clip_val = 1}), spy);
  EXPECT_THAT(twins.weights(),
              ElementsAre(DoubleNear(-1, rounding()), DoubleNear(-2, 2 * rounding())));
  EXPECT_THAT(covered, ElementsAre("a0", "b1"));
  EXPECT_THAT(metrics, testing::IsSupersetOf(
                           Metrics{{"grad_norm", 5}, {"grad_norm/0", 3}, {"grad_norm/1", 4}}));
}

TEST_P(Several, TheSecondGetsItsTrueGradientWhenTheFirstOverflows) {
  AutomaticTwins automatic;
  ManualTwins manual;
  manual.step = [&](const at::Tensor& g, int64_t /*index*/, ManualOptimization& optimization) {
    optimization.manual_backward(g * manual.a + 4 * manual.b);
    optimization.step(0);
    optimization.step(1);
  };
  spy->epoch_end = [](Context& context) {
    EXPECT_EQ(context.global_step(), 2);
    EXPECT_EQ(context.applied_steps(0), 1);
    EXPECT_EQ(context.applied_steps(1), 2);
  };
  fit(automatic, gradients_of({kNan, 1}), tuned(), spy);
  fit(manual, gradients_of({kNan, 1}), tuned(), spy);
  EXPECT_THAT(automatic.weights(), ElementsAre(-1, -8));
  EXPECT_THAT(manual.weights(), ElementsAre(-1, -8));
  const std::vector<double> scales = spy->each(&StepOutcome::loss_scale);
  const double first = scales.front();
  const double then = std::max(1.0, first / 2);
  EXPECT_THAT(scales, ElementsAre(first, first, then, then, first, first, then, then));
}

TEST_P(Several, AManualStepClipsTrueGradients) {
  ManualTwins twins;
  twins.step = [&](const at::Tensor& g, int64_t /*index*/, ManualOptimization& optimization) {
    optimization.manual_backward(g * twins.a);
    EXPECT_EQ(optimization.step().grad_norm, 10);
  };
  fit(twins, gradients_of({10}), tuned({.gradient_clip_val = 1}));
  EXPECT_THAT(twins.weights(), ElementsAre(DoubleNear(-1, rounding()), 0));
}

TEST_P(Several, GradientsThatWaitSurviveAChangeOfScale) {
  ManualTwins twins;
  twins.step = [&](const at::Tensor& g, int64_t index, ManualOptimization& optimization) {
    optimization.manual_backward(g * twins.a + twins.b);
    optimization.step(0);
    if (index == 2) optimization.step(1);
  };
  Trainer(quiet(tuned())).fit(twins, gradients_of({kNan, kNan, 1}), {}, {.may_diverge = true});
  EXPECT_THAT(twins.weights(), ElementsAre(-1, -3));
}

TEST_P(Several, ABackwardPassCanBeKeptToOneOptimizer) {
  ManualTwins twins;
  twins.step = [&](const at::Tensor& /*g*/, int64_t /*index*/, ManualOptimization& optimization) {
    optimization.manual_backward(100 * twins.a + 100 * twins.b);
    optimization.zero_grad(0);
    optimization.zero_grad(1);
    optimization.manual_backward(twins.a + 50 * twins.b, 0);
    optimization.manual_backward(50 * twins.a + 2 * twins.b, 1);
    optimization.step(0);
    optimization.step(1);
  };
  fit(twins, gradients_of({0}), tuned());
  EXPECT_THAT(twins.weights(), ElementsAre(-1, -2));
}

TEST_P(Several, LbfgsFindsTheMinimumOfAWindowOrIsRefusedAtSetUp) {
  int evaluations = 0;
  probe.optimizers = [&] {
    return std::make_unique<torch::optim::LBFGS>(
        probe.parameters(), torch::optim::LBFGSOptions().line_search_fn("strong_wolfe"));
  };
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    ++evaluations;
    return at::mse_loss(probe.w, batch["g"]);
  };
  const auto train = [&] { fit_on(gradients_of({1, 5}), {.accumulate_grad_batches = 2}); };
  if (has_16_bit_weights() && GetParam() != "O2") {
    EXPECT_THAT(error_of<InputError>(train), HasSubstr("set amp.master_weights"));
    EXPECT_EQ(evaluations, 0);
    return;
  }
  train();
  EXPECT_NEAR(probe.w.item<double>(), 3, 2e-3);
  EXPECT_EQ(spy->outcomes.size(), 1);
  EXPECT_EQ(spy->outcomes.at(0).grad_norm, 6);
}

TEST_P(Several, ParametersMayBeFrozenUnfrozenOrUnused) {
  const at::Tensor late = probe.register_parameter("late", at::zeros({1}), /*requires_grad=*/false);
  const at::Tensor unused = probe.register_parameter("unused", at::ones({1}));
  probe.optimizers = [&] {
    return std::make_unique<SGD>(
        std::vector<ParameterGroup>{{{probe.w, late}}, {{unused}, {}, 0.5}}, SGDOptions{.lr = 1});
  };
  probe.step = [&](const Batch& /*batch*/, int64_t index) {
    late.requires_grad_(index == 1);
    return 3 * probe.w + 4 * late;
  };
  fit_on(gradients_of({0, 0, 0}));
  EXPECT_THAT(spy->each(&StepOutcome::grad_norm), ElementsAre(3, 5, 3));
  EXPECT_EQ(late.item<double>(), -4);
  EXPECT_EQ(unused.item<double>(), 1);
}

TEST(Closure, ThatMeetsANanTakesTheWholeStepBack) {
  Probe probe;
  int evaluations = 0;
  probe.optimizers = [&] { return std::make_unique<torch::optim::LBFGS>(probe.parameters()); };
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return (probe.w - 3).square() * (++evaluations == 2 ? kNan : 1);
  };
  std::vector<double> weights;
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context& /*context*/) { weights.push_back(probe.w.item<double>()); };
  fit(probe, gradients_of({0, 0}), {.precision = "16-mixed"}, spy);
  EXPECT_THAT(weights, ElementsAre(0, DoubleNear(3, 1e-5)));
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(65536, 32768));
}

TEST(Closure, IsRefusedAtSetUpBesideASecondOptimizer) {
  Probe probe;
  const at::Tensor other = probe.register_parameter("other", at::zeros({1}));
  probe.optimizers = [&] {
    return Optimizers()
        .add({std::make_unique<torch::optim::LBFGS>(std::vector{probe.w})})
        .add({sgd_on(other)});
  };
  EXPECT_THAT(error_of<InputError>([&] { fit(probe, gradients_of({1}), {}); }),
              HasSubstr("no second optimizer"));
}

TEST(Automatic, RefusesAParameterInTwoOptimizers) {
  Probe probe;
  probe.optimizers = [&] { return Optimizers().add({sgd_on(probe.w)}).add({sgd_on(probe.w)}); };
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1}), {}); }),
              HasSubstr("'w' is in two optimizers"));
}

TEST(Automatic, WarnsOfAParameterThatNoOptimizerTrains) {
  Probe probe;
  const at::Tensor forgotten = probe.register_parameter("forgotten", at::zeros({1}));
  probe.optimizers = [&] { return sgd_on(probe.w); };
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return probe.w + 2 * forgotten; };
  const auto spy = std::make_shared<Spy>();
  spy->before_step = [&](Gradients& /*gradients*/) {
    EXPECT_EQ(forgotten.grad().item<double>(), 2);
  };
  EXPECT_THAT(stderr_of([&] { fit(probe, gradients_of({0, 0}), {.precision = "16-mixed"}, spy); }),
              HasSubstr("'forgotten' gets gradients, but no optimizer trains it"));
}

TEST(Manual, MisuseIsAnErrorThatSaysWhatToDo) {
  ManualTwins twins;
  const auto error_after_backward = [&](const std::function<void(ManualOptimization&)>& misuse,
                                        int64_t accumulate = 1) {
    twins.step = [&](const at::Tensor& /*g*/, int64_t /*index*/, ManualOptimization& optimization) {
      optimization.manual_backward(twins.a * 10);
      misuse(optimization);
      optimization.step(0);
    };
    return error_of([&] {
      fit(twins, gradients_of({0}),
          {.precision = "16-mixed", .accumulate_grad_batches = accumulate});
    });
  };
  EXPECT_THAT(error_after_backward([](ManualOptimization& optimization) { optimization.step(0); }),
              HasSubstr("step(0) was called out of order. Expected manual_backward()"));
  EXPECT_THAT(error_after_backward([](ManualOptimization& optimization) { optimization.step(2); }),
              HasSubstr("there is no optimizer 2"));
  EXPECT_THAT(error_after_backward([&](ManualOptimization& /*optimization*/) {
                torch::nn::utils::clip_grad_norm_(twins.parameters(), 1);
              }),
              HasSubstr("ManualTwins::manual_step altered the gradient of 'a'"));
  EXPECT_THAT(error_after_backward({}, 2), HasSubstr("must be 1 under manual optimization"));
}

TEST(Manual, CountsOnlyBatchesThatStepAndResumesWithWaitingGradients) {
  const TempDir folder;
  const auto train = [&](int64_t max_steps) {
    ManualTwins twins;
    twins.step = [&](const at::Tensor& g, int64_t index, ManualOptimization& optimization) {
      optimization.manual_backward(g * (twins.a + twins.b));
      if (index % 2 == 1) optimization.step(0);
      if (index == 3) optimization.step(1);
    };
    Trainer({.precision = "O2",
             .amp = {.init_scale = 8, .growth_interval = 1},
             .max_steps = max_steps,
             .default_root_dir = folder.path()})
        .fit(twins, gradients_of({1, 2, 4, 8, 16}), {}, {.ckpt_path = "last"});
    return twins.weights();
  };
  EXPECT_THAT(train(1), ElementsAre(-3, 0));
  EXPECT_THAT(train(2), ElementsAre(-15, -15));
}

}  // namespace
}  // namespace fulmen::test
