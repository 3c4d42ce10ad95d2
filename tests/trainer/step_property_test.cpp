// Random runs, each checked against a plain float64 calculation.
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include <random>

#include "support/training.h"

namespace fulmen::test {
namespace {

constexpr int64_t kWidth = 5;
constexpr double kRate = 0.125;

struct RandomRun {
  explicit RandomRun(uint64_t seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](uint64_t limit) { return static_cast<int64_t>(random() % limit); };
    precision = precisions()[below(precisions().size())];
    window = 1 + below(4);
    kind = below(6);
    clip = 0.5 * static_cast<double>(below(3));
    for (int64_t batch = 0, batches = 3 + below(10); batch < batches; ++batch) {
      // Sixteenths, which every type holds exactly; all of one sign, so that no sum cancels.
      for (int64_t column = 0; column < kWidth; ++column)
        values.push_back(static_cast<double>(1 + below(16)) / 16);
      if (below(7) == 0)
        values.back() = below(2) == 0 ? kNan : std::numeric_limits<double>::infinity();
      weights.push_back(static_cast<double>(below(5) == 0 ? 0 : 1 + below(1000)));
    }
  }

  at::Tensor gradients() const { return at::tensor(values, at::kDouble).view({-1, kWidth}); }

  std::string precision;
  int64_t window;
  int64_t kind;
  double clip;
  std::vector<double> values;
  std::vector<double> weights;
};

struct CountedSgd : torch::optim::SGD {
  CountedSgd(const std::vector<at::Tensor>& tensors, int& counter)
      : SGD(tensors, torch::optim::SGDOptions(kRate).momentum(0.5)), steps(&counter) {}
  at::Tensor step(LossClosure closure) override {
    ++*steps;
    return SGD::step(closure);
  }
  int* steps;
};

Optimizers optimizer_of_kind(int64_t kind, const std::vector<at::Tensor>& w, int& counted_steps) {
  if (kind == 0) return std::make_unique<SGD>(w, SGDOptions{.lr = kRate, .momentum = 0.5});
  if (kind == 1) return std::make_unique<CountedSgd>(w, counted_steps);
  if (kind == 2) return std::make_unique<RMSprop>(w, RMSpropOptions{.lr = kRate, .alpha = 0.75});
  if (kind == 3) return std::make_unique<Adam>(w, AdamOptions{.lr = kRate, .betas = {0.5, 0.75}});
  if (kind == 4)
    return std::make_unique<torch::optim::Adam>(
        w, torch::optim::AdamOptions(kRate).betas({0.5, 0.75}));
  return std::make_unique<AdamW>(
      w, AdamWOptions{.lr = kRate, .betas = {0.5, 0.75}, .weight_decay = 0.5});
}

struct Calculation {
  void step(int64_t kind, const at::Tensor& g) {
    ++steps;
    square = 0.75 * square + 0.25 * g * g;
    mean = 0.5 * mean + (kind <= 1 ? g : 0.5 * g);
    if (kind == 5) w = w * (1 - kRate * 0.5);
    if (kind <= 1) {
      w = w - kRate * mean;
    } else if (kind == 2) {
      w = w - kRate * g / square.sqrt();
    } else {
      w = w - kRate * (mean / (1 - std::pow(0.5, steps))) /
                  (square / (1 - std::pow(0.75, steps))).sqrt();
    }
  }

  at::Tensor w = at::zeros({kWidth}, at::kDouble);
  at::Tensor mean = w;
  at::Tensor square = w;
  int steps = 0;
  /// The true gradient of each window that is applied.
  std::vector<at::Tensor> gradients;
  std::vector<bool> applied;
};

Calculation calculate(const RandomRun& run) {
  Calculation result;
  const auto batches = std::ssize(run.weights);
  for (int64_t start = 0; start < batches; start += run.window) {
    at::Tensor sum = at::zeros({kWidth}, at::kDouble);
    double total = 0;
    for (int64_t batch = start; batch < std::min(batches, start + run.window); ++batch) {
      if (run.weights[batch] > 0) sum += run.weights[batch] * run.gradients()[batch];
      total += run.weights[batch];
    }
    const at::Tensor gradient = sum / total;
    const auto norm = gradient.norm().item<double>();
    result.applied.push_back(std::isfinite(norm));
    if (!std::isfinite(norm)) continue;
    result.gradients.push_back(gradient);
    result.step(run.kind,
                run.clip > 0 ? gradient * std::min(1.0, run.clip / (norm + 1e-6)) : gradient);
  }
  return result;
}

void check_run(const RandomRun& run) {
  const Calculation expected = calculate(run);
  const std::map<std::string, double> looser = {
      {"O2", 2e-3}, {"O3", 4e-3}, {"16-true", 4e-3}, {"bf16-true", 4e-2}};
  const double tolerance = looser.contains(run.precision) ? looser.at(run.precision) : 1e-5;

  Probe probe(kWidth);
  int counted_steps = 0;
  probe.optimizers = [&] { return optimizer_of_kind(run.kind, probe.parameters(), counted_steps); };
  probe.step = [&](const Batch& batch, int64_t index) {
    return Loss((batch["g"] * probe.w).sum(), run.weights.at(index));
  };
  const auto spy = std::make_shared<Spy>();
  size_t seen = 0;
  // Only exactly one unscale gives the true gradient.
  spy->before_step = [&](Gradients& /*gradients*/) {
    EXPECT_TRUE(
        at::allclose(probe.w.grad().to(at::kDouble), expected.gradients.at(seen++), tolerance));
  };
  stderr_of([&] {
    Trainer(quiet({.precision = run.precision,
                   .amp = {.init_scale = 1024, .growth_interval = 3},
                   .accumulate_grad_batches = run.window,
                   .gradient_clip_val = run.clip,
                   .callbacks = {spy}}))
        .fit(probe, DataLoader({{"g", run.gradients().to(at::kFloat)}}), {}, {.may_diverge = true});
  });

  std::vector<bool> applied;
  for (const StepOutcome& outcome : spy->outcomes) applied.push_back(outcome.applied());
  EXPECT_EQ(applied, expected.applied);
  EXPECT_EQ(seen, expected.steps);
  EXPECT_EQ(counted_steps, run.kind == 1 ? expected.steps : 0);
  EXPECT_TRUE(at::allclose(probe.w.to(at::kDouble), expected.w, tolerance))
      << probe.w << expected.w;
}

TEST(RandomRuns, GetOneUnscaleAtMostOneStepAndTheFloat64Update) {
  for (uint64_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    const RandomRun run(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + " in " + run.precision);
    check_run(run);
  }
}

}  // namespace
}  // namespace fulmen::test
