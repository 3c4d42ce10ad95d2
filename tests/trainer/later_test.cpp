// What a hook puts off has the same effect on a GPU, where it runs late, as on a CPU.
#include "support/training.h"

namespace fulmen::test {
namespace {

struct LateReader : Callback {
  bool runs_ahead() const override { return true; }
  void on_before_optimizer_step(Context& context, Gradients& gradients) override {
    context.read_later(gradients.norm(), [&](const at::Tensor& norm) {
      if (skips) gradients.skip_step("too late");
      context.log("read", norm);
    });
  }
  void on_after_optimizer_step(Context& context, const StepOutcome& outcome) override {
    context.log("after", outcome.grad_norm);
  }
  bool skips = false;
};

struct RowKeeper : Logger {
  void log_metrics(const Metrics& row, int64_t step) override {
    rows.push_back({static_cast<double>(step), row.at("read"), row.at("after")});
  }
  std::vector<std::vector<double>> rows;
};

TEST(Later, LogsIntoTheRowOfTheStepThatPutItOff) {
  const TempDir root;
  const auto logger = std::make_shared<RowKeeper>();
  Probe probe;
  TrainerOptions options{.log_every_n_steps = 1, .callbacks = {std::make_shared<LateReader>()}};
  options.default_root_dir = root.path();
  options.loggers = {logger};
  fit(probe, gradients_of({3, 5, 7}), options);
  EXPECT_EQ(logger->rows, (std::vector<std::vector<double>>{{0, 3, 3}, {1, 5, 5}, {2, 7, 7}}));
}

TEST(Later, RefusesTheGradientsOfAHookThatHasReturned) {
  const auto reader = std::make_shared<LateReader>();
  reader->skips = true;
  Probe probe;
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({3, 5}), {.callbacks = {reader}}); }),
              testing::HasSubstr("Gradients was used inside later"));
}

TEST(Later, AHookThatSpoilsTheGradientsSkipsTheStepWithOrWithoutAClip) {
  for (const double clip : {0.0, 100.0}) {
    Probe probe;
    const auto spy = std::make_shared<Spy>();
    spy->before_step = [&](Gradients& gradients) {
      if (spy->outcomes.size() == 1) gradients.entries().front().values.fill_(kNan);
    };
    fit(probe, gradients_of({1, 2, 4}), {.gradient_clip_val = clip}, spy);
    EXPECT_EQ(probe.moved(), 5) << clip;
  }
}

}  // namespace
}  // namespace fulmen::test
