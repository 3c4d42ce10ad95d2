#include <nlohmann/json.hpp>

#include "support/program.h"

namespace fulmen::test {
namespace {

TEST(Profiler, SimpleCountsEachStageHookAndWaitForData) {
  const TempDir root;
  const Result result = run_in(root, "fit", mlp_config(),
                               {"--trainer.profiler=simple", "--trainer.max_steps=3",
                                "--trainer.gradient_clip_val=1", "--trainer.callbacks=ZClip"});
  for (const std::string action :
       {"waiting for data", "Mlp::training_step", "backward", "unscale and check",
        "ZClip::on_before_optimizer_step", "clip", "optimizer step", "writing logs"})
    EXPECT_THAT(result.out, testing::ContainsRegex("\n  " + action + " +3 ")) << action;
  EXPECT_THAT(result.out, HasSubstr("writing checkpoints"));
}

TEST(Profiler, TraceIsJsonWithTheSpansInOrderEvenAfterAFailure) {
  const TempDir root;
  EXPECT_EQ(run_in(root, "fit", mlp_config(),
                   {"--trainer.profiler=trace", "--trainer.callbacks=EarlyStopping",
                    "--trainer.callbacks.monitor=no_loss"})
                .status,
            2);
  std::vector<std::string> names;
  double free_from = 0;
  for (const auto& event : nlohmann::json::parse(read_text(root / "version_0/fit-trace.json"))) {
    const std::string name = event.at("name");
    if (name != "Mlp::training_step" && name != "backward") continue;
    EXPECT_EQ(event.at("ph"), "X");
    EXPECT_GE(event.at("ts").get<double>(), free_from);
    free_from = event.at("ts").get<double>() + event.at("dur").get<double>();
    names.push_back(name);
  }
  ASSERT_EQ(names.size(), 2 * rows_with(root / "version_0/metrics.csv", "train_loss").size());
  EXPECT_EQ(names.back(), "backward");
}

}  // namespace
}  // namespace fulmen::test
