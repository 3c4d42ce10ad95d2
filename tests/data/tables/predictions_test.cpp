#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/data/tables/table_data.h>

#include "support/process.h"
#include "support/tables.h"

namespace fulmen::test {
namespace {

using testing::MatchesRegex;
using testing::StartsWith;

std::vector<std::string> lines_of(const fs::path& path) {
  std::istringstream text(read_text(path));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

using Predictions = OnTable;

TEST_F(Predictions, NeedOnlyTheCheckpointAndHaveARowForEachOfTheFiles) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--trainer.max_epochs=60"})));
  fs::remove(inputs / "pets.csv");
  const fs::path fresh = inputs.write("new.csv", "colour;weight\nred;0,5\nred;50,5\namber;\n");
  ASSERT_TRUE(succeeded(from_last("predict", {"--data.predict", fresh})));
  EXPECT_THAT(lines_of(root / "version_1/predictions.csv"),
              ElementsAre("row,prediction,probability_no,probability_yes", StartsWith("0,no,0.9"),
                          MatchesRegex("1,yes,0\\.[0-4].*"), StartsWith("2,")));
}

TEST_F(Predictions, KeepCellsThatLookLikeFormulasAsText) {
  const std::string text = replaced(replaced(pets_csv(), "yes", "=1+1"), ",no", ",@no");
  ASSERT_TRUE(succeeded(fit_on(text, {"--data.id_column=colour"})));
  const fs::path fresh = inputs.write(
      "new.csv",
      "colour,weight\n\"=SUM(1,2)\",1\n+a,1\n-b,1\n-007,1\n+49151,1\n-7,1\n\"a\"\"b\",1\n");
  ASSERT_TRUE(
      succeeded(from_last("predict", {"--data.predict", fresh, "--output", inputs / "out.csv"})));
  EXPECT_THAT(lines_of(inputs / "out.csv"),
              ElementsAre("colour,prediction,probability_=1+1,probability_@no",
                          MatchesRegex("\"'=SUM\\(1,2\\)\",'[=@].*"), StartsWith("'+a,"),
                          StartsWith("'-b,"), StartsWith("'-007,"), StartsWith("'+49151,"),
                          StartsWith("-7,"), StartsWith("\"a\"\"b\",")));
}

TEST_F(Predictions, OfARegressionAreInTheTargetsUnits) {
  ASSERT_TRUE(succeeded(fit_on(replaced(pets_csv(), ".5,", "000.5,"),
                               {"--data.target=weight", "--data.standardize_target=true"})));
  ASSERT_TRUE(succeeded(from_last("predict", {})));
  EXPECT_THAT(column_of(rows_with(root / "version_1/predictions.csv", "row"), "prediction"),
              AllOf(testing::SizeIs(60), testing::Each(DoubleNear(20'000, 15'000))));
}

TEST_F(Predictions, KeepTheDigitsOfALargeTargetInEveryKindOfFile) {
  std::string text = "weight,adopted\n";
  for (int row = 0; row < 120; ++row)
    text += std::to_string(row % 61) + "," + std::to_string(1'700'000'000 + row % 61) + "\n";
  ASSERT_TRUE(succeeded(
      fit_on(text, {"--optimizer=Adam", "--optimizer.lr=0.01", "--trainer.max_epochs=5"})));
  ASSERT_TRUE(succeeded(from_last("predict", {"--output", inputs / "out.csv"})));
  ASSERT_TRUE(succeeded(from_last("predict", {"--output", inputs / "out.safetensors"})));
  const at::Tensor written =
      at::tensor(column_of(rows_with(inputs / "out.csv", "row"), "prediction"), at::kDouble);
  EXPECT_TRUE(written.allclose(at::arange(120, at::kDouble) % 61 + 1.7e9, 0, 10));
  EXPECT_TRUE(
      read_safetensors(inputs / "out.safetensors").tensor("output").flatten().equal(written));
}

TEST_F(Predictions, HaveARowForEachThatPandasHas) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--data.features=[weight]"})));
  int version = 0;
  for (const std::string text :
       {"weight\n1\n\"\"\n\n \n3\nNA\n", "weight,b\n1,2\n,\n\n  \n3,4\n,\n\n",
        "weight,b\n1,2\n,\n3,4\n,0\n,\n,\n,\n"}) {
    ASSERT_TRUE(succeeded(from_last("predict", {"--data.predict", inputs.write("new.csv", text)})));
    const fs::path path = root / ("version_" + std::to_string(++version)) / "predictions.csv";
    const std::vector<std::string> lines = lines_of(path);
    ASSERT_EQ(lines.size(), 5) << text;
    EXPECT_EQ(lines[2].substr(1, 12), lines[4].substr(1, 12));
    EXPECT_NE(lines[2].substr(1, 12), lines[3].substr(1, 12));
  }
}

TEST_F(Predictions, GiveNoClassToARowWhoseOutputsAreNotNumbers) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  const fs::path fresh = inputs.write("new.csv", "colour,weight\nred,1e300\nred,3\n");
  ASSERT_TRUE(succeeded(from_last("predict", {"--data.predict", fresh})));
  EXPECT_THAT(lines_of(root / "version_1/predictions.csv"),
              ElementsAre(StartsWith("row,"), "0,,,", MatchesRegex("1,(yes|no),0.*")));
}

TEST_F(Predictions, KeepIdsWhoseColumnHasTheNameOfAnother) {
  for (int version = 0; const std::string name : {"row", "prediction"}) {
    ASSERT_TRUE(
        succeeded(fit_on(replaced(pets_csv(), "colour", name), {"--data.id_column", name})));
    const fs::path output = inputs / (name + ".csv");
    ASSERT_TRUE(
        succeeded(run({"predict", "--ckpt_path", last_of(root, version), "--output", output})));
    EXPECT_THAT(lines_of(output).at(0), Not(HasSubstr(name + "," + name + ",")));
    EXPECT_THAT(lines_of(output).at(1), StartsWith("red,"));
    version += 2;
  }
}

TEST_F(Predictions, LeaveNoFileWhenTheDiskIsFull) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  std::string text = "colour,weight\n";
  for (int row = 0; row < 6000; ++row) text += "red," + std::to_string(row % 997 * 0.03) + "\n";
  const fs::path fresh = inputs.write("new.csv", text);
  for (const char* name : {"out.csv", "out.parquet"}) {
    const TempDir outputs;
    const Result result = Process({"predict", "--ckpt_path", last_of(root), "--data.predict", fresh,
                                   "--data.batch_size=500", "--output", outputs / name},
                                  "trap '' XFSZ; ulimit -f 32")
                              .wait();
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.err, HasSubstr(name + std::string(": cannot write this file")));
    EXPECT_TRUE(fs::is_empty(outputs.path())) << name;
  }
}

TEST(PredictionWriter, GivesItsFileANameOnlyOnceItIsWhole) {
  struct Watcher : Probe {
    Batch predict_step(const Batch& batch, int64_t /*index*/) override {
      EXPECT_FALSE(fs::exists(folder / "out.csv"));
      return {{"score", batch["g"]}};
    }
    TempDir folder;
  } model;
  Trainer(quiet({.callbacks = {made<PredictionWriter>({.output = model.folder / "out.csv"})}}))
      .predict(model, gradients_of({1, 2, 3}));
  EXPECT_EQ(read_text(model.folder / "out.csv"), "row,score\n0,1\n1,2\n2,3\n");
}

TEST_F(Predictions, ReplaceNoFile) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  const Result result = from_last("predict", {"--output", inputs / "pets.csv"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("is there already"));
  EXPECT_EQ(read_text(inputs / "pets.csv"), pets_csv());
  EXPECT_FALSE(fs::exists(root / "version_1"));
}

TEST_F(Predictions, OfTwoRanksAreInTheOrderOfTheRows) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv() + "1,red,no\n")));
  for (const std::string ranks : {"1", "2"}) {
    ASSERT_TRUE(
        succeeded(Process({"predict", "--ckpt_path", last_of(root), "--data.batch_size=1",
                           "--trainer.devices", ranks, "--output", inputs / (ranks + ".csv")})
                      .wait()));
  }
  EXPECT_EQ(lines_of(inputs / "2.csv").size(), 62);
  EXPECT_EQ(read_text(inputs / "2.csv"), read_text(inputs / "1.csv"));
}

TEST(PredictionWriter, WritesAsItGoesAndLeavesAWholeFileAfterAFailure) {
  struct FailsLate : Probe {
    Batch predict_step(const Batch& batch, int64_t index) override {
      if (index == 2) throw Error("out of luck");
      return {{"score", batch["g"] * 2}};
    }
  };
  const TempDir folder;
  for (const char* name : {"out.csv", "out.parquet"}) {
    FailsLate model;
    Trainer trainer(quiet({.callbacks = {made<PredictionWriter>({.output = folder / name})}}));
    EXPECT_THAT(error_of([&] { trainer.predict(model, gradients_of({1, 2, 3, 4, 5}, 2)); }),
                HasSubstr("out of luck"));
    TableData written({.path = folder / name,
                       .target = "score",
                       .labels = {.standardize_target = false},
                       .split = {.val_fraction = 0},
                       .loader = {.batch_size = 9}});
    EXPECT_TRUE(all_of(written.train_dataloader(), "y").equal(at::tensor({2.F, 4.F, 6.F, 8.F})));
  }
}

TEST_F(Predictions, AndTheReportKeepClassNamesAsText) {
  ASSERT_TRUE(succeeded(fit_on(replaced(pets_csv(), "yes", "<b>yes"),
                               {"--model.metrics=[confusion_matrix, f1_per_class]"})));
  ASSERT_TRUE(succeeded(run({"report", root / "version_0", "--output", root / "page.html"})));
  EXPECT_THAT(read_text(root / "page.html"),
              AllOf(HasSubstr("<th>&#60;b&#62;yes</th>"), Not(HasSubstr("<b>yes"))));
}

}  // namespace
}  // namespace fulmen::test
