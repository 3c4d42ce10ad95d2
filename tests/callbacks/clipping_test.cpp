#include <fulmen/callbacks/adaptive_clipping.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

// The size of each step that SGD at a rate of 1 takes on these gradients, under 16-mixed.
std::vector<double> steps_under(const std::shared_ptr<Callback>& clip,
                                const std::vector<double>& gradients) {
  Probe probe;
  std::vector<double> steps;
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context& /*context*/) {
    steps.push_back(probe.moved());
    probe.w.data().zero_();
  };
  fit(probe, gradients_of(gradients), {.precision = "16-mixed", .callbacks = {clip}}, spy);
  return steps;
}

auto near_each(const std::vector<double>& values) {
  return testing::Pointwise(DoubleNear(1e-4), values);
}

TEST(ClipByNorm, TakesAnyP) {
  const double infinity = std::numeric_limits<double>::infinity();
  for (const auto& [p, norm] : std::map<double, double>{{0.5, std::pow(2 + std::sqrt(3), 2)},
                                                        {1, 7},
                                                        {2, 5},
                                                        {3, std::cbrt(91)},
                                                        {900, 4},
                                                        {infinity, 4}}) {
    Probe probe;
    const at::Tensor other = probe.register_parameter("other", at::zeros({1}));
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return 3 * probe.w - 4 * other; };
    fit(probe, gradients_of({0}),
        {.precision = "16-mixed", .gradient_clip_val = 1, .gradient_clip_norm_type = p});
    EXPECT_NEAR(other.item<double>(), 4 / norm, 1e-6) << p;
  }
}

// Brock et al.: a unit with |G| / max(|W|, eps) above lambda is scaled to lambda * max(|W|, eps).
TEST(UnitwiseClip, LimitsEachUnitByItsOwnWeights) {
  Probe probe(0);
  const at::Tensor start = at::tensor({3.0F, 4.0F, 30.0F, 40.0F, 0.0F, 0.0F}).view({3, 1, 2});
  const at::Tensor filters = probe.register_parameter("filters", start.clone());
  const at::Tensor table = probe.register_parameter("table", start.squeeze(1).clone());
  const at::Tensor bias = probe.register_parameter("bias", at::tensor({6.0F, 8.0F}));
  const at::Tensor head = probe.register_parameter("head", at::ones({1}));
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    const at::Tensor direction = at::tensor({0.0F, 2.0F});
    const at::Tensor rows = at::embedding(table, at::tensor({2, 0}), -1, false, /*sparse=*/true);
    return (filters * direction).sum() + (rows * direction).sum() + (bias * direction).sum() +
           9 * head;
  };
  fit(probe, gradients_of({0}),
      {.precision = "16-mixed",
       .callbacks = {std::make_shared<UnitwiseClip>(
           UnitwiseClipOptions{.clipping = 0.1, .exclude = {"he*"}})}});
  // The limits are 0.5, 5 and 0.0001, and every unit's gradient has the norm 2.
  EXPECT_TRUE(
      at::allclose((start - filters).select(2, 1).flatten(), at::tensor({0.5F, 2.0F, 1e-4F})));
  EXPECT_TRUE(
      at::allclose((start.squeeze(1) - table).select(1, 1), at::tensor({0.5F, 0.0F, 1e-4F})));
  EXPECT_TRUE(at::allclose(bias, at::tensor({6.0F, 7.0F})));
  EXPECT_EQ(head.item<double>(), -8);
}

// Seetharaman et al.: the threshold is the p-th percentile of the unclipped norms, this one
// included.
TEST(AutoClip, ClipsToAPercentileOfTheHistory) {
  EXPECT_THAT(steps_under(std::make_shared<AutoClip>(), {2, 12, kNan, 1, 22}),
              near_each({2, 3, 0, 1, 1.3}));
  EXPECT_THAT(steps_under(std::make_shared<AutoClip>(AutoClipOptions{50}), {2, 12, 1, 22}),
              near_each({2, 7, 1, 7}));
}

// Kumar et al.: with z above the threshold t, the norm becomes mean + t * t / z * deviation, and
// that goes into the moving averages.
TEST(ZClip, ShrinksASpikeByTheReciprocalRule) {
  // After 1 and 3: mean 2, deviation 1. Then 12 has z = 10 and becomes 2 + 4 / 10. That leaves the
  // mean at 2.2 and the variance at 0.52, so 3 has z = 1.1 and passes; then they are 2.6 and 0.34,
  // and 8 becomes 2.6 + 4 * 0.34 / 5.4.
  const auto clip =
      std::make_shared<ZClip>(ZClipOptions{.alpha = 0.5, .z_thresh = 2, .warmup_steps = 2});
  EXPECT_THAT(steps_under(clip, {1, 3, 12, 3, 8}), near_each({1, 3, 2.4, 3, 2.6 + 4 * 0.34 / 5.4}));
}

TEST(LearnedClips, ResumeWithTheirHistory) {
  for (const auto& clip : std::vector<std::shared_ptr<Callback>>{
           std::make_shared<AutoClip>(),
           std::make_shared<ZClip>(ZClipOptions{.warmup_steps = 2})}) {
    const auto moved = [&](const TempDir& folder, int64_t steps) {
      Probe probe;
      Trainer({.max_steps = steps, .default_root_dir = folder.path(), .callbacks = {clip}})
          .fit(probe, gradients_of({1, 3, 2, 50, 9}), {}, {.ckpt_path = "last"});
      return probe.moved();
    };
    const TempDir broken;
    moved(broken, 3);
    EXPECT_EQ(moved(broken, 5), moved(TempDir(), 5));
  }
}

}  // namespace
}  // namespace fulmen::test
