#include <fulmen/data/tensor_data.h>

#include <numeric>
#include <set>

#include "support/pictures.h"
#include "support/tables.h"
#include "support/tokenizers.h"

namespace fulmen::test::held_out {

using Ids = std::vector<int>;
using Words = std::vector<std::string>;

// The samples that steps have been given, by what tells them apart.
struct Seen {
  std::set<std::string> trained;
  std::set<std::string> scored;
};
Seen seen;

struct Witness : Module {
  static void note(const Batch& batch, std::set<std::string>& samples) {
    for (int64_t row = 0; row < batch.size(); ++row) {
      const bool is_picture = batch.contains("x") && batch["x"].size(1) == 3;
      const at::Tensor own =
          batch.contains("input_ids")
              ? batch["input_ids"][row].masked_select(batch["attention_mask"][row].eq(1))
              : batch[is_picture ? "x" : "y"][row].contiguous();
      samples.emplace(static_cast<const char*>(own.const_data_ptr()), own.nbytes());
    }
  }
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    note(batch, seen.trained);
    return weight.sum();
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override { note(batch, seen.scored); }
  void test_step(const Batch& batch, int64_t /*index*/) override { note(batch, seen.scored); }

  at::Tensor weight = register_parameter("weight", at::zeros({1}));
};

Ids ids_from(int first, int end) {
  Ids ids(end - first);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Ids operator+(Ids ids, const Ids& more) {
  ids.insert(ids.end(), more.begin(), more.end());
  return ids;
}

// Writes these samples in this order, as `name`, and returns the options that read them.
using Writer = Words (*)(const TempDir& folder, const std::string& name, const Ids& ids);

std::string rows_of(const Ids& ids) {
  // An index as pandas writes it, which does not move with its row.
  std::string text = ",size,y,label,prompt,answer\n";
  for (int place = 0; const int id : ids) {
    const std::string own = std::to_string(id);
    text += std::to_string(place++) + "," + own + ".5," + own + ".25," + (id % 2 == 0 ? "a" : "b") +
            ",Text " + own + ",Yes\n";
  }
  return text;
}

Words table(const TempDir& folder, const std::string& name, const Ids& ids) {
  return {"--data=TableData",
          "--data.target=y",
          "--data.standardize_target=false",
          "--data.drop=[label, prompt, answer]",
          "--data.path",
          folder.write(name + ".csv", rows_of(ids))};
}

Words labelled_text(const TempDir& folder, const std::string& name, const Ids& ids) {
  return {"--data=TextClassificationData",
          "--data.text=prompt",
          "--data.tokenizer",
          write_tokenizer(folder, {}),
          "--data.path",
          folder.write(name + ".csv", rows_of(ids))};
}

Words prompts(const TempDir& folder, const std::string& name, const Ids& ids) {
  return {"--data=PromptAnswerData", "--data.tokenizer", write_tokenizer(folder, {}), "--data.path",
          folder.write(name + ".csv", rows_of(ids))};
}

Words pictures(const TempDir& folder, const std::string& name, const Ids& ids) {
  fs::remove_all(folder / name);
  for (int place = 1000; const int id : ids) {
    at::manual_seed(id);
    const fs::path own = folder / name / (id % 2 == 0 ? "a" : "b");
    write_pictures(own, 1, 0);
    fs::rename(own / "0.png", own / (std::to_string(place++) + ".png"));
  }
  return {"--data=ImageFolderData", "--data.size=4", "--data.train_crop=none",
          "--data.eval_crop=none",  "--data.train",  folder / name};
}

Words idx(const TempDir& folder, const std::string& /*name*/, const Ids& ids) {
  const at::Tensor labels = at::tensor(ids, at::kInt).to(at::kByte);
  folder.write("train-images-idx3-ubyte", idx_bytes(labels.view({-1, 1, 1}).repeat({1, 2, 2})));
  folder.write("train-labels-idx1-ubyte", idx_bytes(labels));
  return {"--data=IdxData", "--data.path", folder.path()};
}

Words tensors(const TempDir& folder, const std::string& name, const Ids& ids) {
  const at::Tensor y = at::tensor(ids, at::kInt);
  return {"--data=TensorData", "--data.train",
          write_tensors(folder / name, {{"x", y.view({-1, 1})}, {"y", y}})};
}

class HeldOut : public testing::TestWithParam<Writer> {
 protected:
  void SetUp() override { seen = {}; }

  Result on(const Ids& ids, const std::string& command, const Words& more) {
    Words words = GetParam()(inputs, "all", ids);
    if (GetParam() != tensors) words.emplace_back("--data.val_fraction=0.2");
    words.insert(words.end(), more.begin(), more.end());
    seen.scored.clear();
    return run_in(root, command, config, words, App().add<Witness>("Witness"));
  }
  static size_t leaks() {
    return std::ranges::count_if(seen.scored,
                                 [](const auto& one) { return seen.trained.contains(one); });
  }

  TempDir inputs;
  TempDir root;
  fs::path config = inputs.write("run.yaml", R"(seed_everything: 1
trainer: {max_epochs: 1, enable_progress_bar: false}
model: Witness
optimizer: SGD
)");
  Ids all = ids_from(0, 60);
};

class HeldOutShare : public HeldOut {};
INSTANTIATE_TEST_SUITE_P(Data, HeldOutShare,
                         testing::Values(table, labelled_text, prompts, pictures, idx));
class HeldOutFile : public HeldOut {};
INSTANTIATE_TEST_SUITE_P(Data, HeldOutFile,
                         testing::Values(table, labelled_text, prompts, pictures, tensors));

TEST_P(HeldOutShare, OutlastsChangesToTheFileAndTheSeed) {
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  const std::set<std::string> held_out = seen.scored;
  EXPECT_EQ(held_out.size(), 12);
  EXPECT_EQ(seen.trained.size(), 48);
  for (const char* start : {"--ckpt_path", "--weights_path"}) {
    const Words later = {start, last_of(root), "--seed_everything=2"};
    ASSERT_TRUE(succeeded(on(Ids(all.rbegin(), all.rend()), "validate", later)));
    EXPECT_EQ(seen.scored, held_out);
    ASSERT_TRUE(succeeded(on(ids_from(60, 80) + all, "validate", later)));
    EXPECT_EQ(seen.scored.size(), 16);
    EXPECT_EQ(leaks(), 0);
    ASSERT_TRUE(succeeded(on(ids_from(20, 60), "validate", later)));
    EXPECT_TRUE(std::ranges::includes(held_out, seen.scored));
  }
}

TEST_P(HeldOutShare, OutlastsAChainOfFits) {
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  ASSERT_TRUE(succeeded(
      on(ids_from(60, 90) + all, "fit", {"--weights_path", last_of(root), "--seed_everything=2"})));
  EXPECT_EQ(seen.scored.size(), 18);
  EXPECT_EQ(leaks(), 0);
  ASSERT_TRUE(
      succeeded(on(ids_from(10, 100), "fit", {"--ckpt_path=last", "--trainer.max_epochs=2"})));
  EXPECT_THAT(seen.scored, Not(IsEmpty()));
  EXPECT_EQ(leaks(), 0);
}

TEST_P(HeldOutShare, KeepsEqualSamplesOnOneSide) {
  ASSERT_TRUE(succeeded(on(all + all, "fit", {})));
  EXPECT_EQ(seen.scored.size(), 12);
  EXPECT_EQ(leaks(), 0);
}

TEST_P(HeldOutShare, CannotGrowIntoTheTrainingSamples) {
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  const Result larger = on(all, "validate", {"--ckpt_path=last", "--data.val_fraction=0.5"});
  EXPECT_EQ(larger.status, 2);
  EXPECT_THAT(larger.err, AllOf(HasSubstr("val_fraction"), HasSubstr("trained with 0.2")));
  ASSERT_TRUE(succeeded(on(all, "validate", {"--ckpt_path=last", "--data.val_fraction=0.1"})));
  EXPECT_EQ(seen.scored.size(), 6);
  EXPECT_EQ(leaks(), 0);
  ASSERT_TRUE(
      succeeded(on(all, "validate",
                   {"--ckpt_path=last", "--data.val_fraction=0.5", "--data.allow_overlap=true"})));
  EXPECT_EQ(seen.scored.size(), 30);
}

TEST_P(HeldOutShare, IsRefusedWhereEverySampleMayHaveBeenEdited) {
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  const Result edited = on(ids_from(100, 160), "validate", {"--ckpt_path=last"});
  EXPECT_EQ(edited.status, 2);
  EXPECT_THAT(edited.err, HasSubstr("may be edited training samples"));
}

TEST_P(HeldOutFile, IsScoredWithoutItsTrainingSamples) {
  const std::string mixed = GetParam()(inputs, "mixed", ids_from(50, 70)).back();
  ASSERT_TRUE(succeeded(on(all, "fit", {"--data.val", mixed})));
  EXPECT_EQ(seen.scored.size(), 10);
  EXPECT_EQ(leaks(), 0);
  ASSERT_TRUE(
      succeeded(on(all, "test", {"--ckpt_path=last", "--data.val", mixed, "--data.test", mixed})));
  EXPECT_EQ(seen.scored.size(), 10);
  EXPECT_EQ(leaks(), 0);
}

TEST_P(HeldOutFile, ThatIsAnEditedVersionOfTheSplitOneHasOnlyItsHeldOutSamplesScored) {
  if (GetParam() == tensors) GTEST_SKIP() << "It splits no file.";
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  const std::string edited = GetParam()(inputs, "edited", ids_from(15, 75)).back();
  ASSERT_TRUE(succeeded(on(all, "test", {"--ckpt_path=last", "--data.test", edited})));
  EXPECT_THAT(seen.scored.size(), AllOf(testing::Gt(3), testing::Le(12)));
}

TEST_P(HeldOutFile, MayBeTheTrainingDataItself) {
  const Result result = on(all, "fit", {"--data.val", GetParam()(inputs, "all", all).back()});
  EXPECT_EQ(seen.scored, seen.trained);
  EXPECT_THAT(result.err, HasSubstr("data.val names the samples that are trained on"));
}

TEST_F(OnTable, ATestShareCannotBeTakenAfterTraining) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  const Result result = from_last("test", {"--data.test_fraction=0.3"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("data.test_fraction"));
}

TEST_F(OnTable, RowsOfFewKindsAreAllLearned) {
  std::string text = "colour,adopted\n";
  for (int row = 0; row < 120; ++row)
    text += std::string(1, char('a' + row % 6)) + (row % 2 == 0 ? ",yes\n" : ",no\n");
  EXPECT_THAT(fit_on(text).err, AllOf(HasSubstr("90 of 120 rows"), HasSubstr("colour (6)")));
}

TEST_F(OnTable, ManyRowsWithoutATargetNeedAnOption) {
  std::string text = pets_csv();
  for (int row = 0; row < 20; ++row) text += std::to_string(row) + ",red,\n";
  const Result result = fit_on(text);
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, AllOf(HasSubstr("row 62: 20 of 80 rows"), HasSubstr("skip_unlabelled")));
  EXPECT_FALSE(fs::exists(root / "version_0"));
  EXPECT_THAT(fit_on(text, {"--data.skip_unlabelled=true"}).err, HasSubstr("45 of 80 rows"));
}

TEST_F(OnTable, ExportedWeightsKeepTheirSplitAndTheirColumns) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  ASSERT_TRUE(succeeded(from_last("export", {"--output", inputs / "w.safetensors"})));
  const auto validate = [&](const std::string& option) {
    return fit_on(pets_csv() + "900.5,mauve,yes\n",
                  {"--weights_path", inputs / "w.safetensors", option}, "validate");
  };
  ASSERT_TRUE(succeeded(validate("--data.split_seed=2")));
  EXPECT_EQ(last_scores(1).at("val_loss"), last_scores(0).at("val_loss"));
  EXPECT_THAT(validate("--data.val_fraction=0.7").err, HasSubstr("Set it back"));
  EXPECT_EQ(read_safetensors(inputs / "w.safetensors").text("fulmen_tensor.data.split.trained"),
            "int64 0 x");
}

TEST_F(OnTable, ARareClassHasARowInTheScore) {
  std::string text = "weight,adopted\n";
  for (int row = 0; row < 100; ++row)
    text += std::to_string(row * 37 % 101) + (row % 40 == 7 ? ".5,fraud\n" : ".5,ok\n");
  EXPECT_THAT(fit_on(text, {"--data.val_fraction=0.1"}).err, HasSubstr("89 of 100 rows"));
}

TEST(HeldOutTensors, AreKnownBesideATensorThatTrainingLacks) {
  const TempDir folder;
  const at::Tensor x = at::arange(12).view({6, 2});
  TensorData data({.train = write_tensors(folder / "train", {{"x", x.slice(0, 0, 4)}}),
                   .val = write_tensors(folder / "val", {{"index", at::arange(6)}, {"x", x}})});
  data.train_dataloader();
  EXPECT_EQ(data.val_dataloader().value().dataset()->size(), 2);
}

// The scores are those that the program which wrote each file printed for it.
TEST_F(OnTable, StoredCheckpointsScoreTheRowsThatTheyHeldOut) {
  const std::string sorted =
      "weight,colour,adopted\n" + pets_csv().substr(pets_csv().find("7.5,")) + "20.5,red,yes\n";
  for (const auto& [name, loss, outlasts_sorting] :
       {std::tuple("format_1_table", "0.55773", false), std::tuple("format_3", "0.53772", true)}) {
    const Words start = {"--ckpt_path",
                         source_path("tests/checkpoints") / (name + std::string(".safetensors"))};
    EXPECT_THAT(fit_on(pets_csv(), start, "validate").out, HasSubstr(loss));
    const Result result = fit_on(sorted, start, "validate");
    EXPECT_THAT(result.out + result.err,
                HasSubstr(outlasts_sorting ? loss : "has changed since the checkpoint"));
    EXPECT_EQ(
        fit_on(pets_csv(), {start[0], start[1], "--data.val_fraction=0.5"}, "validate").status, 2);

    // Once resumed, it has a record.
    ASSERT_TRUE(succeeded(fit_on(pets_csv(), start)));
    EXPECT_THAT(fit_on(pets_csv(), {"--ckpt_path=last"}, "validate").out, HasSubstr(loss));
    EXPECT_THAT(fit_on(sorted, {"--ckpt_path=last"}, "validate").out, HasSubstr(loss));
  }
}

class HeldOutText : public testing::Test {
 protected:
  static std::string lines(const Ids& ids) {
    std::string text;
    for (const int id : ids) text += "Line " + std::to_string(10000 + id) + "\n";
    return text;
  }
  Result on(const Ids& ids, const std::string& command,
            const Words& more = {"--ckpt_path=last"}) const {
    inputs.write("text.txt", lines(ids));
    return run_in(root, command, config, more);
  }

  TempDir inputs;
  TempDir root;
  fs::path config = inputs.write("run.yaml", R"(seed_everything: 1
trainer: {max_steps: 1}
model: {class_path: Lstm, init_args: {embedding_size: 2, hidden_size: 2}}
data: {class_path: TextData, init_args: {path: text.txt}}
)");
  Ids all = ids_from(0, 500);
};

TEST_F(HeldOutText, MayGrowOrLoseSomeOfItsEnd) {
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  for (const Ids& ids :
       {ids_from(0, 600), ids_from(0, 480), ids_from(20, 500), ids_from(900, 1200)})
    EXPECT_TRUE(succeeded(on(ids, "validate")));
}

TEST_F(HeldOutText, IsRefusedWithTrainingTextAtItsEnd) {
  ASSERT_TRUE(succeeded(on(all, "fit", {})));
  for (const Ids& ids :
       {ids_from(0, 400), Ids(all.rbegin(), all.rend()), ids_from(900, 1200) + ids_from(0, 100)}) {
    EXPECT_THAT(on(ids, "validate").err,
                HasSubstr("is not the text that the checkpoint was trained on"));
    EXPECT_EQ(on(ids, "fit", {"--weights_path", last_of(root)}).status, 2);
  }
  EXPECT_THAT(on(all, "validate", {"--ckpt_path=last", "--data.val_fraction=0.2"}).err,
              HasSubstr("trained with 0.1"));
}

}  // namespace fulmen::test::held_out
