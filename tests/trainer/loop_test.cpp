#include <ATen/Context.h>
#include <nlohmann/json.hpp>
#include <torch/nn/modules/dropout.h>

#include <set>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Json = nlohmann::json;

const Json& lightning() {
  static const Json kTraces =
      Json::parse(read_text(source_path("tests/reference/loop_traces.json")));
  return kTraces;
}

// The twin of the module in reference/make_loop_traces.py.
struct Scripted : Probe {
  void on_train_epoch_start(Context& /*context*/) override { trace += '['; }
  void on_train_epoch_end(Context& /*context*/) override { trace += ']'; }
  void on_before_optimizer_step(Context& /*context*/, Gradients& /*gradients*/) override {
    trace += 'S';
  }
  Loss training_step(const Batch& batch, int64_t index) override {
    trace += 'b';
    log("train_loss", 1);
    return Probe::training_step(batch, index);
  }
  void validation_step(const Batch& /*batch*/, int64_t /*index*/) override {
    trace += 'v';
    log("val_loss", lightning()["val_loss"].at(validations).get<double>());
  }
  void on_validation_end(Context& context) override {
    validations += context.sanity_checking() ? 0 : 1;
  }
  void on_fit_end(Context& /*context*/) override { print(trace); }

  std::string trace;
  size_t validations = 0;
};

struct TenAndFour : DataModule {
  std::optional<DataLoader> train_dataloader() override {
    return gradients_of(std::vector(10, 1.0));
  }
  std::optional<DataLoader> val_dataloader() override { return gradients_of(std::vector(4, 1.0)); }
};

Json steps_with(const fs::path& csv, const std::string& column) {
  return fs::exists(csv) ? Json(column_of(rows_with(csv, column), "step")) : Json::array();
}

// Where fulmen departs from Lightning on purpose; docs/lightning.md lists those places.
Json with_departures(Json expected) {
  const Json trainer = expected["trainer"];
  if (trainer.contains("min_steps") || trainer.contains("min_epochs")) {
    // A stop that has to wait adds no rows of its own, but for the last step's.
    const bool stops_in_an_epoch = trainer.value("min_steps", 0) > 10;
    auto& rows = expected["train_rows"].get_ref<Json::array_t&>();
    std::erase_if(rows, [&, last = rows.back()](const Json& step) {
      return step.get<int>() % 3 != 2 && !(stops_in_an_epoch && step == last);
    });
  }
  // Lightning ranks the weights of steps 24 and 28 by the score of step 20.
  if (expected["checkpoints"] == Json({"epoch=2-step=24", "epoch=2-step=28"}))
    expected["checkpoints"] = {"epoch=1-step=20", "epoch=2-step=30"};
  return expected;
}

TEST(Loops, DoWhatLightningsDoUnderEachOption) {
  const App app = App().add<Scripted>("Scripted").add<TenAndFour>("TenAndFour");
  ASSERT_GT(lightning()["runs"].size(), 40);
  for (const Json& traced : lightning()["runs"]) {
    const Json expected = with_departures(traced);
    SCOPED_TRACE(expected["trainer"].dump());
    const TempDir folder;
    const Json config = {
        {"trainer", expected["trainer"]}, {"model", "Scripted"}, {"data", "TenAndFour"}};
    const Result result = run_in(folder, "fit", folder.write("run.yaml", config.dump()), {}, app);
    ASSERT_TRUE(succeeded(result));
    EXPECT_EQ(result.out.substr(0, result.out.find('\n')), expected["trace"].get<std::string>());
    EXPECT_EQ(steps_with(folder / "version_0/metrics.csv", "train_loss"), expected["train_rows"]);
    EXPECT_EQ(steps_with(folder / "version_0/metrics.csv", "val_loss"), expected["val_rows"]);

    std::set<std::string> checkpoints;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
      if (entry.path().extension() == ".safetensors") checkpoints.insert(entry.path().stem());
    }
    EXPECT_EQ(checkpoints.erase("last"), expected["trainer"].contains("fast_dev_run") ? 0 : 1);
    EXPECT_EQ(Json(checkpoints), expected["checkpoints"]);
  }
}

TEST(Loops, FinishTheWindowBeforeStopping) {
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [](Context& context) { context.request_stop(); };
  fit(probe, gradients_of({1, 2, 3, 100}), {.accumulate_grad_batches = 3}, spy);
  EXPECT_NEAR(probe.moved(), 2, 1e-6);
}

TEST(Loops, ValidateByTheClock) {
  const auto validations = [](Duration interval) {
    Probe probe;
    int count = 0;
    probe.validate = [&](const Batch& /*batch*/) { ++count; };
    Trainer(quiet({.val_check_interval = interval, .num_sanity_val_steps = 0}))
        .fit(probe, gradients_of({1, 1, 1}), gradients_of({1}));
    return count;
  };
  EXPECT_EQ(validations(Duration(0)), 3);
  EXPECT_EQ(validations(std::chrono::hours(1)), 0);
}

TEST(Loops, OverfitOnTheSameBatchesThoughTheLoaderShuffles) {
  Probe probe;
  std::vector<double> seen;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    seen.push_back(batch["g"].item<double>());
    return probe.w * 1;
  };
  fit(probe, DataLoader({{"g", at::arange(50)}}, {.shuffle = true}),
      {.max_epochs = 2, .overfit_batches = 2});
  EXPECT_THAT(seen, ElementsAre(0, 1, 0, 1));
}

TEST(Loops, RefuseOptionsThatDoNotFitTheData) {
  Probe probe;
  const DataLoader three = gradients_of({1, 1, 1});
  EXPECT_THAT(error_of([&] { fit(probe, three, {.limit_train_batches = 0.1}); }),
              HasSubstr("leaves none of the 3 batches"));
  EXPECT_THAT(error_of([&] { Trainer(quiet({.val_check_interval = 4})).fit(probe, three, three); }),
              HasSubstr("an epoch has 3 batches"));
  EXPECT_THAT(error_of([] { Trainer({.accumulate_grad_batches = 0}); }),
              HasSubstr("'trainer.accumulate_grad_batches' must be at least 1"));
}

TEST(Validation, GivesEachSubmoduleItsModeBack) {
  Probe probe;
  const auto outer = probe.register_module("outer", std::make_shared<Probe>());
  const auto inner = outer->register_module("inner", torch::nn::Dropout());
  const auto other = probe.register_module("other", torch::nn::Dropout());
  outer->eval();
  inner->train();
  const auto modes = [&] {
    return std::vector{probe.is_training(), outer->is_training(), inner->is_training(),
                       other->is_training(), at::GradMode::is_enabled()};
  };
  int steps = 0;
  probe.validate = [&](const Batch& /*batch*/) { EXPECT_THAT(modes(), testing::Each(false)); };
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    EXPECT_THAT(modes(), ElementsAre(true, false, true, true, true));
    return probe.w * ++steps;
  };
  Trainer(quiet({.max_epochs = 2})).fit(probe, gradients_of({1}), gradients_of({1}));
  EXPECT_EQ(steps, 2);
  EXPECT_THAT(modes(), ElementsAre(true, false, true, true, true));
}

TEST(Validation, IsSkippedInAFitWhenTheModuleHasNoStepForIt) {
  struct TrainOnly : Probe {
    void validation_step(const Batch& batch, int64_t index) override {
      Module::validation_step(batch, index);  // NOLINT(bugprone-parent-virtual-call)
    }
  } module;
  Trainer trainer(quiet());
  EXPECT_THAT(stderr_of([&] { trainer.fit(module, gradients_of({1}), gradients_of({1})); }),
              HasSubstr("skipping validation: TrainOnly has no validation_step"));
  EXPECT_EQ(module.moved(), 1);
  EXPECT_THAT(error_of<InputError>([&] { trainer.test(module, gradients_of({1})); }),
              HasSubstr("has no test_step"));
}

TEST(Debugging, DetectAnomalyNamesTheOperation) {
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return probe.w.sqrt() * 0; };
  EXPECT_THAT(
      error_of<std::exception>([&] { fit(probe, gradients_of({1}), {.detect_anomaly = true}); }),
      HasSubstr("'SqrtBackward0' returned nan"));
}

TEST(Debugging, DeterministicHoldsForTheRunAlone) {
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    at::zeros({2}).put_(at::tensor({int64_t{0}, int64_t{0}}), at::ones({2}));
    return probe.w * 1;
  };
  EXPECT_THAT(error_of<std::exception>(
                  [&] { fit(probe, gradients_of({1}), {.deterministic = Determinism::strict}); }),
              HasSubstr("does not have a deterministic implementation"));
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  fit(probe, gradients_of({1}), {.deterministic = Determinism::warn});
  EXPECT_EQ(probe.moved(), 1);
}

TEST(Loss, ThatCannotTrainIsRefused) {
  Probe probe(2);
  const auto error_for = [&](const Loss& loss) {
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return loss; };
    return error_of([&] { fit(probe, gradients_of({1}), {}); });
  };
  EXPECT_THAT(error_for(probe.w * 1), HasSubstr("holds 2 values"));
  EXPECT_THAT(error_for(probe.w.sum().detach()), HasSubstr("depends on no parameter"));
  EXPECT_THAT(error_for({probe.w.sum(), -1}), HasSubstr("weight -1"));
}

}  // namespace
}  // namespace fulmen::test
