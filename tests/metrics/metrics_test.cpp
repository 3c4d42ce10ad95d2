// tests/python/test_metrics.py compares the values with torchmetrics'.
#include <fulmen/metrics/classification.h>
#include <fulmen/metrics/regression.h>
#include <nlohmann/json.hpp>

#include "support/data_files.h"
#include "support/program.h"
#include "support/ranks.h"
#include "support/regression.h"

namespace fulmen::test {
namespace {

struct LargestError : Metric {
  void update(MetricState& state, const at::Tensor& preds,
              const at::Tensor& target) const override {
    state.append("errors", (preds.flatten() - target.flatten()).abs());
  }
  at::Tensor compute(const MetricState& state) const override { return state["errors"].max(); }
};

// Of the 25 pairs of a positive and a negative sample, 18 are in order and 2 are tied. Above 0.5
// lie 3 of the positive samples and 1 of the others.
constexpr double kAuroc = 19.0 / 25;
constexpr double kF1 = 6.0 / 9;

DataLoader scored_rows(int64_t batch_size) {
  return DataLoader(
      {{"x", at::tensor({0.9F, 0.1F, 0.4F, 0.4F, 0.8F, 0.7F, 0.2F, 0.6F, 0.3F, 0.2F})},
       {"y", at::tensor({1, 0, 1, 0, 1, 0, 0, 1, 0, 1})}},
      {.batch_size = batch_size});
}

struct Scorer : Probe {
  explicit Scorer(const LogOptions& options = {}) {
    const auto score = [this, options](const std::string& split, const Batch& batch) {
      log(split + "_auroc", AUROC(), batch["x"], batch["y"], options);
      log(split + "_f1", F1Score(), batch["x"], batch["y"], options);
      log(split + "_worst", LargestError(), batch["x"], batch["y"], options);
    };
    step = [this, score](const Batch& batch, int64_t /*index*/) {
      score("train", batch);
      return Loss(w.sum());
    };
    validate = [score](const Batch& batch) { score("val", batch); };
  }
};

void expect_scores(const Metrics& metrics, const std::string& split, const std::string& end = "") {
  EXPECT_NEAR(metrics.at(split + "_auroc" + end), kAuroc, 1e-7);
  EXPECT_NEAR(metrics.at(split + "_f1" + end), kF1, 1e-7);
  EXPECT_NEAR(metrics.at(split + "_worst" + end), 0.8, 1e-7);
}

TEST(Metric, IsOfTheWholeEpochWhateverTheBatches) {
  for (const int64_t batch_size : {1, 3, 10}) {
    Scorer scorer;
    const Metrics metrics = Trainer(quiet()).fit(scorer, scored_rows(batch_size), scored_rows(4));
    expect_scores(metrics, "train");
    expect_scores(metrics, "val");
  }
}

TEST(Metric, StartsAfreshInEachEpochAndAfterTheSanityCheck) {
  struct Count : Metric {
    void update(MetricState& state, const at::Tensor& preds,
                const at::Tensor& /*target*/) const override {
      state.add("samples", at::tensor(preds.numel()));
    }
    at::Tensor compute(const MetricState& state) const override { return state["samples"]; }
  };
  Probe probe;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    probe.log("trained", Count(), batch["x"], batch["y"]);
    return Loss(probe.w.sum());
  };
  probe.validate = [&](const Batch& batch) { probe.log("seen", Count(), batch["x"], batch["y"]); };
  for (const int64_t epochs : {1, 2}) {
    const Metrics metrics =
        Trainer(quiet({.max_epochs = epochs})).fit(probe, scored_rows(3), scored_rows(3));
    EXPECT_EQ(metrics.at("trained"), 10);
    EXPECT_EQ(metrics.at("seen"), 10);
  }
}

TEST(Metric, OnStepGivesTheBatchsValueToo) {
  Scorer scorer({.on_step = true});
  const Metrics metrics = Trainer(quiet()).fit(scorer, scored_rows(4));
  expect_scores(metrics, "train", "_epoch");
  EXPECT_EQ(metrics.at("train_auroc_step"), 0);
}

TEST(Metric, IsKeptApartForEachLoader) {
  Scorer scorer;
  const DataLoader perfect({{"x", at::tensor({0.F, 1.F})}, {"y", at::tensor({0, 1})}});
  const Metrics metrics =
      Trainer(quiet()).fit(scorer, perfect, std::vector{scored_rows(3), perfect});
  expect_scores(metrics, "val", "/dataloader_idx_0");
  EXPECT_EQ(metrics.at("val_auroc/dataloader_idx_1"), 1);
}

TEST(Metric, CanBeMonitored) {
  Scorer scorer;
  const auto stopping = made<EarlyStopping>({.monitor = "val_auroc", .patience = 2, .mode = "max"});
  Trainer(quiet({.max_epochs = 9, .callbacks = {stopping}}))
      .fit(scorer, scored_rows(10), scored_rows(3));
  EXPECT_EQ(scorer.moved(), 3);
}

Metrics score_until(int64_t steps, const fs::path& root) {
  Scorer scorer;
  return Trainer(saving_in(root, {.max_epochs = 1, .max_steps = steps}))
      .fit(scorer, scored_rows(1), {}, {.ckpt_path = "last"});
}

TEST(Metric, GoesOnAfterAResumeInsideTheEpoch) {
  const TempDir root;
  score_until(3, root.path());
  score_until(7, root.path());
  expect_scores(score_until(-1, root.path()), "train");
}

using MetricOnRanks = OnRanks;

TEST_F(MetricOnRanks, CountsEachSampleOnceWhereTheyDoNotGoRound) {
  if (!is_rank_of(3)) return;
  Scorer scorer;
  const Metrics metrics = Trainer(quiet()).fit(scorer, scored_rows(1), scored_rows(3));
  expect_scores(metrics, "train");
  expect_scores(metrics, "val");
}

TEST_F(MetricOnRanks, GoesOnAfterAResumeOnAnotherNumberOfRanks) {
  if (is_rank_of(2)) score_until(2, folder());
  if (!is_rank()) expect_scores(score_until(-1, folder()), "train");
}

TEST(Metric, TakesLogitsProbabilitiesOrLabels) {
  const at::Tensor logits = at::tensor({2.F, 1.F, 0.F, 0.F, 3.F, 1.F, 1.F, 2.F, -4.F}).view({3, 3});
  const at::Tensor labels = at::tensor({0, 2, 2});
  for (const at::Tensor& preds : {logits, logits.softmax(1), logits.argmax(1)})
    EXPECT_DOUBLE_EQ(Accuracy({.num_classes = 3})(preds, labels).item<double>(), 1.0 / 3);
  EXPECT_DOUBLE_EQ(Accuracy({.top_k = 2})(logits, labels).item<double>(), 2.0 / 3);
}

TEST(Metric, RanksLogitsWhoseProbabilitiesRoundToZeroOrOne) {
  // Of the 36 pairs of a positive and a negative sample, 34 are in order.
  const at::Tensor labels = at::ones({15}, at::kLong).index_fill(0, at::tensor({0L, 1L, 4L}), 0);
  for (const double scale : {1, 1000}) {
    const at::Tensor half = at::linspace(9, 13, 15) * scale;
    for (const at::Tensor& logits : {half * 2, at::stack({-half, half}, 1)})
      EXPECT_NEAR(AUROC()(logits, labels).item<double>(), 17.0 / 18, 1e-12);
    const at::Tensor three = at::stack({-half, half, -half}, 1);
    const at::Tensor each = AUROC({.average = "none"})(three, labels);
    EXPECT_NEAR(each[0].item<double>(), 17.0 / 18, 1e-12);
    EXPECT_NEAR(each[1].item<double>(), 17.0 / 18, 1e-12);
  }
}

TEST(Metric, TakesNoRowOfNaNForRight) {
  const at::Tensor scores = at::tensor({NAN, NAN, 1.F, 0.F}).view({2, 2});
  EXPECT_EQ(Accuracy()(scores, at::tensor({0, 0})).item<double>(), 0.5);
}

TEST(Metric, RefusesInputsThatDoNotFit) {
  const at::Tensor scores = at::rand({4, 3});
  EXPECT_THAT(error_of([&] { F1Score()(scores, at::tensor({0, 1, 2, 3})); }),
              HasSubstr("the label 3, and its classes are 0 to 2"));
  EXPECT_THAT(error_of([&] { AUROC()(scores, at::tensor({0, 1})); }),
              HasSubstr("shape [4, 3] for labels of shape [2]"));
  EXPECT_THAT(error_of([&] { MeanAbsoluteError()(scores, at::rand({4})); }), HasSubstr("[4, 3]"));
}

class MetricsInYaml : public testing::Test {
 protected:
  Result fit_with(std::vector<std::string> words) const {
    words.insert(words.end(), {"--data.val", mlp_config().parent_path() / "data.safetensors"});
    return run_in(root, "fit", mlp_config(), words, App().add<Certainty>("certainty"));
  }

  struct Certainty : Metric {
    void update(MetricState& state, const at::Tensor& preds,
                const at::Tensor& /*target*/) const override {
      state.append("highest", preds.softmax(1).amax(1));
    }
    at::Tensor compute(const MetricState& state) const override { return state["highest"].mean(); }
  };

  TempDir root;
};

TEST_F(MetricsInYaml, AreLoggedUnderTheirNames) {
  ASSERT_TRUE(succeeded(
      fit_with({"--model.metrics=[Accuracy, top_3_accuracy, recall_per_class, certainty]"})));
  const Row last = rows_with(root / "version_0/metrics.csv", "val_accuracy").back();
  EXPECT_NEAR(last.at("val_accuracy"), last.at("val_acc"), 1e-6);
  EXPECT_GT(last.at("val_top_3_accuracy"), last.at("val_acc"));
  EXPECT_TRUE(last.contains("val_recall_per_class/9"));
  EXPECT_GT(last.at("val_certainty"), 0.1);
  EXPECT_LT(last.at("val_certainty"), 1);
}

TEST_F(MetricsInYaml, ThatAreMisspeltAreRefusedBeforeARunFolderIsMade) {
  const Result result = fit_with({"--model.metrics=[f1, aurok]"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("has 'aurok', which is no metric. Did you mean 'auroc'?"));
  EXPECT_TRUE(fs::is_empty(root.path()));
}

TEST_F(MetricsInYaml, AreDrawnInTheReport) {
  ASSERT_TRUE(succeeded(fit_with({"--model.metrics=[auroc, confusion_matrix]"})));
  ASSERT_TRUE(succeeded(run({"report", root / "version_0", "--output", root / "page.html"})));
  const auto plots = nlohmann::json::parse(read_text(root / "version_0/plots.json"));
  const int first_cell = plots["val_confusion_matrix"]["rows"][0][0];
  EXPECT_THAT(read_text(root / "page.html"),
              AllOf(HasSubstr("val_auroc: ROC curve"),
                    testing::ContainsRegex("<tr><th>0</th><td [^>]*>" + std::to_string(first_cell) +
                                           "</td>")));
}

}  // namespace
}  // namespace fulmen::test
