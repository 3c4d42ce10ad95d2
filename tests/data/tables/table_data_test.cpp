#include <fulmen/data/tables/table_data.h>

#include "support/tables.h"

namespace fulmen::test {
namespace {

// Each row's number, and a class that is "rare" in one row of ten.
std::string numbered_csv() {
  std::string text = "number,kind\n";
  for (int row = 0; row < 200; ++row)
    text += std::to_string(row) + (row % 10 == 0 ? ",rare\n" : ",usual\n");
  return text;
}

class Split : public testing::Test {
 protected:
  TableData split_by(int64_t seed, bool standardize = false) const {
    return TableData({.path = path,
                      .target = "kind",
                      .features = {"number"},
                      .standardize = standardize,
                      .split = {.val_fraction = 0.2, .test_fraction = 0.1, .split_seed = seed}});
  }

  TempDir folder;
  fs::path path = folder.write("rows.csv", numbered_csv());
};

TEST_F(Split, GivesEachRowToOnePartAndEachPartItsShareOfEachClass) {
  TableData data = split_by(1);
  std::vector<at::Tensor> numbers;
  for (const auto& [loader, rows] : {std::pair(data.train_dataloader(), 140),
                                     {data.val_dataloader(), 40},
                                     {data.test_dataloader(), 20}}) {
    numbers.push_back(all_of(loader, "x").flatten());
    EXPECT_EQ(numbers.back().numel(), rows);
    EXPECT_EQ(all_of(loader, "y").eq(0).sum().item<int>(), rows / 10);
  }
  EXPECT_TRUE(at::cat(numbers).msort().equal(at::arange(200, at::kFloat)));
}

TEST_F(Split, DependsOnItsSeedAlone) {
  seed_everything(1);
  const at::Tensor first = all_of(split_by(7).val_dataloader(), "x");
  seed_everything(2);
  EXPECT_TRUE(all_of(split_by(7).val_dataloader(), "x").equal(first));
  EXPECT_FALSE(all_of(split_by(8).val_dataloader(), "x").equal(first));
}

TEST_F(Split, IsStandardizedByTheTrainingRowsAlone) {
  const at::Tensor trained = all_of(split_by(1).train_dataloader(), "x");
  const at::Tensor expected = (all_of(split_by(1).val_dataloader(), "x") - trained.mean()) /
                              trained.std(/*unbiased=*/false);
  EXPECT_TRUE(all_of(split_by(1, true).val_dataloader(), "x").allclose(expected, 0, 1e-6));
}

TEST(TableData, FillsInTheTrainingMeanAndGivesAnUnseenCategoryZeros) {
  const TempDir folder;
  TableData data({.path = folder.write("train.csv", "n,c,y\n1,b,no\n3,a,yes\n,,no\n8,a,\n"),
                  .target = "y",
                  .standardize = false,
                  .split = {.val = folder.write(
                                "val.csv", "y,extra,c,n\nyes,0,new,NA\nno,0,,9\nno,0,B,0\n")}});
  at::Tensor x;
  EXPECT_THAT(stderr_of([&] { x = all_of(data.val_dataloader(), "x"); }),
              AllOf(HasSubstr("train.csv, row 5: 1 of 4 rows, from this one on, have no value"),
                    HasSubstr("val.csv, row 2: the column 'c' holds 'new'")));
  EXPECT_TRUE(x.equal(at::tensor({2, 0, 0, 0, 9, 0, 0, 1, 0, 0, 1, 0}).view({3, 4}).to(at::kFloat)))
      << x;
}

TEST(TableData, ALargeTableKeepsTheDigitsThatItsColumnsDifferIn) {
  constexpr int kRows = 400'000;
  std::string text = "time,count,y\n";
  for (int row = 0; row < kRows; ++row) {
    text += "1700000000." + std::to_string(row % 7) + "," + std::to_string(90'000'000 + row % 7) +
            (row % 2 == 0 ? ",no\n" : ",yes\n");
  }
  const TempDir folder;
  TableData data({.path = folder.write("large.csv", text),
                  .target = "y",
                  .split = {.val_fraction = 0},
                  .loader = {.batch_size = kRows}});
  const at::Tensor expected = (at::arange(kRows, at::kFloat) % 7 - 3) / 2;
  EXPECT_TRUE(all_of(data.predict_dataloader(), "x").allclose(expected.unsqueeze(1), 0, 1e-4));
}

TEST_F(OnTable, AnotherOrderOfTheColumnsGivesTheSameRun) {
  std::string reversed;
  std::istringstream lines(pets_csv());
  for (std::string line; std::getline(lines, line);) {
    const size_t comma = line.find(',');
    reversed += line.substr(comma + 1) + "," + line.substr(0, comma) + "\n";
  }
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  ASSERT_TRUE(succeeded(fit_on(reversed)));
  EXPECT_NEAR(last_scores(1).at("val_loss"), last_scores(0).at("val_loss"), 1e-6);
}

TEST_F(OnTable, F1ShowsThatARareClassIsNeverFoundInEveryCommand) {
  std::string text = "weight,adopted\n";
  for (int row = 0; row < 200; ++row)
    text += std::to_string(row * 37 % 200) + (row % 10 == 0 ? ".5,fraud\n" : ".5,ok\n");
  ASSERT_TRUE(
      succeeded(fit_on(text, {"--model.metrics=[f1]", "--optimizer=Adam", "--optimizer.lr=0.01"})));
  ASSERT_TRUE(succeeded(from_last("validate", {})));
  for (const int version : {0, 1}) {
    EXPECT_GT(last_scores(version).at("val_acc"), 0.7);
    EXPECT_EQ(last_scores(version).at("val_f1"), 0);
  }
}

TEST_F(OnTable, MlpTakesItsFirstAndLastSizeFromTheData) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--model.hidden_sizes=[7, 5]"})));
  const State saved = read_safetensors(last_of(root));
  EXPECT_THAT(saved.tensor("model.layers.0.weight").sizes(), ElementsAre(7, 4));
  EXPECT_THAT(saved.tensor("model.layers.2.weight").sizes(), ElementsAre(2, 5));
  EXPECT_THAT(fit_on(pets_csv(), {"--model.sizes=[3, 2]"}).err,
              HasSubstr("starts with 3, but each sample of 'x' holds 4 values"));
}

TEST_F(OnTable, AnMlpThatDoesNotFitTheClassesIsRefusedBeforeARunFolderIsMade) {
  EXPECT_THAT(fit_on(pets_csv(), {"--model.sizes=[4, 10]"}).err,
              HasSubstr("gives the model 10 outputs, but the data has 2 classes"));
  const std::string numbered = replaced(replaced(pets_csv(), "yes", "1"), ",no", ",0");
  EXPECT_THAT(fit_on(numbered, {"--model.loss=mse"}).err, HasSubstr("set data.task to regression"));
  EXPECT_TRUE(fs::is_empty(root.path()));
  EXPECT_TRUE(succeeded(fit_on(numbered, {"--model.loss=mse", "--data.task=regression"})));
}

TEST_F(OnTable, SuchAnMlpServesEveryCommandAndTheCallbacksThatNameLayers) {
  EXPECT_TRUE(succeeded(
      fit_on(pets_csv(),
             {"--trainer.callbacks=[{class_path: Lora, init_args: {target_modules: layers.0}}]",
              "--trainer.save_frozen_weights=false", "--trainer.precision=O2"})));
  fs::remove(inputs / "pets.csv");
  ASSERT_TRUE(succeeded(from_last("export", {"--output", inputs / "out.safetensors"})));
  EXPECT_THAT(read_safetensors(inputs / "out.safetensors").tensor("layers.0.weight").sizes(),
              ElementsAre(100, 4));
  EXPECT_TRUE(succeeded(fit_on(pets_csv(), {"--precisions=32-true,O2"}, "compare")));
  EXPECT_TRUE(succeeded(fit_on(pets_csv(), {}, "lr-find")));
  EXPECT_TRUE(succeeded(fit_on(pets_csv(), {"--weights_path", inputs / "out.safetensors"})));
}

TEST_F(OnTable, ClassWeightsTrainAsIfTheRowsWereRepeated) {
  const std::vector<std::string> whole = {"--data.val_fraction=0", "--data.standardize=false",
                                          "--data.batch_size=20", "--optimizer=SGD",
                                          "--trainer.accumulate_grad_batches=9"};
  std::string repeated = pets_csv();
  std::istringstream lines(pets_csv());
  for (std::string line; std::getline(lines, line);) {
    for (int copy = 0; copy < 3 && line.ends_with("yes"); ++copy) repeated += line + "\n";
  }
  ASSERT_TRUE(succeeded(fit_on(repeated, whole)));
  const State expected = read_safetensors(last_of(root));
  for (int version = 0; const std::string weights : {"{yes: 4}", "balanced", "{yes: 1}"}) {
    std::vector<std::string> words = whole;
    words.push_back("--data.class_weights=" + weights);
    ASSERT_TRUE(succeeded(fit_on(pets_csv(), words)));
    EXPECT_EQ(read_safetensors(last_of(root, ++version))
                  .tensor("model.layers.1.bias")
                  .allclose(expected.tensor("model.layers.1.bias"), 0, 1e-7),
              weights != "{yes: 1}")
        << weights;
  }
}

TEST_F(OnTable, ARealTargetIsScoredInItsOwnUnitsWhenItIsStandardized) {
  const std::string text = replaced(pets_csv(), ".5,", "000.5,");
  ASSERT_TRUE(succeeded(fit_on(
      text, {"--data.target=weight", "--data.standardize_target=true", "--model.metrics=rmse",
             "--data.val_fraction=null", "--data.val", inputs / "pets.csv"})));
  TableData plain({.path = inputs / "pets.csv",
                   .target = "weight",
                   .labels = {.standardize_target = false},
                   .split = {.val_fraction = 0}});
  const auto deviation = all_of(plain.train_dataloader(), "y").std(false).item<double>();
  const Row scores = last_scores();
  EXPECT_NEAR(scores.at("val_rmse") / deviation, std::sqrt(scores.at("val_loss")), 1e-5);
}

TEST_F(OnTable, ACheckpointKeepsItsStatisticsWhenTheTrainingFileHasChanged) {
  const fs::path val = inputs.write("val.csv", pets_csv());
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--data.val", val, "--data.val_fraction=null"})));
  inputs.write("pets.csv", pets_csv() + "9000,amber,no\n");
  ASSERT_TRUE(succeeded(from_last("validate", {})));
  EXPECT_EQ(last_scores(1).at("val_loss"), last_scores(0).at("val_loss"));
  EXPECT_THAT(from_last("validate", {"--data.drop=colour"}).err,
              HasSubstr("but the checkpoint was trained with"));
}

}  // namespace
}  // namespace fulmen::test
