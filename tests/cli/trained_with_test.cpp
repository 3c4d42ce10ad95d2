#include <fulmen/data/images/image_folder_data.h>

#include "support/archives.h"
#include "support/pictures.h"
#include "support/tables.h"
#include "support/tokenizers.h"

namespace fulmen::test::trained_with {

testing::AssertionResult refused(const Result& result, const std::string& words) {
  if (result.status == 2 && result.err.find(words) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit status " << result.status << ": " << result.err;
}

class OnPairs : public testing::Test {
 protected:
  OnPairs() {
    write_tokenizer(tokenizer, {"a b"});
    write_pairs(1);
  }
  void write_pairs(int length) const {
    std::string text = "prompt,answer\n";
    for (int row = 0; row < 10; ++row)
      text += std::to_string(row) + "," + std::string(length, 'x') + "\n";
    inputs.write("pairs.csv", text);
  }
  Result operator()(const std::string& command, const std::vector<std::string>& more = {}) const {
    return run_in(root, command, config, more);
  }

  TempDir inputs;
  TempDir tokenizer;
  TempDir root;
  fs::path config = inputs.write("run.yaml", R"(trainer: {max_steps: 1}
model: {class_path: Gpt, init_args: {vocab_size: 260, block_size: 700, n_layer: 1, n_embd: 8}}
data: {class_path: PromptAnswerData, init_args: {path: pairs.csv, tokenizer: )" +
                                                 tokenizer.path().string() + "}}\n");
};

TEST_F(OnPairs, AReplacedTokenizerIsRefusedButAMovedOneIsNot) {
  ASSERT_TRUE(succeeded((*this)("fit")));
  const TempDir moved;
  write_tokenizer(moved, {"a b"});
  write_tokenizer(tokenizer, {"b a"});
  EXPECT_TRUE(
      succeeded((*this)("validate", {"--ckpt_path=last", "--data.tokenizer", moved.path()})));
  for (const char* command : {"fit", "validate", "predict"}) {
    for (const char* start : {"--ckpt_path", "--weights_path"})
      EXPECT_TRUE(refused((*this)(command, {start, last_of(root)}), "data.tokenizer"));
  }
  EXPECT_TRUE(
      succeeded((*this)("fit", {"--weights_path", last_of(root), "--weights_strict=false"})));
}

TEST_F(OnPairs, OptionsThatChangeWhatTheWeightsComputeAreRefused) {
  ASSERT_TRUE(succeeded((*this)("fit", {"--model.n_head=2", "--data.prompt_template=Q {prompt}"})));
  EXPECT_TRUE(refused((*this)("validate", {"--ckpt_path=last"}),
                      "is 4, but the checkpoint was trained with 2"));
  EXPECT_TRUE(
      refused((*this)("validate", {"--ckpt_path=last", "--model.n_head=2"}), "prompt_template"));
  EXPECT_TRUE(succeeded((*this)("fit", {"--ckpt_path=last", "--model.n_head=2"})));
}

TEST_F(OnPairs, LongRowsAreCutOnlyWhenAsked) {
  write_pairs(600);
  EXPECT_TRUE(refused((*this)("fit"), "up to 602. Set data.max_length"));
  EXPECT_FALSE(fs::exists(root / "version_0"));
  const Result whole = (*this)("fit", {"--data.max_length=700"});
  EXPECT_TRUE(succeeded(whole));
  EXPECT_THAT(whole.err, Not(HasSubstr("are cut")));
}

TEST(TrainedWith, AReplacedGraphIsRefusedButNewSourceLinesAreNot) {
  const TempDir folder;
  const auto edit_first_node = [&](const std::function<void(nlohmann::json&)>& edit) {
    return edited_archive(folder, "classifier", [&](nlohmann::json& json) {
      for (nlohmann::json& node : json["graph_module"]["graph"]["nodes"]) edit(node);
    });
  };
  const fs::path config = config_for_archive(folder, edit_first_node([](nlohmann::json&) {}));
  ASSERT_TRUE(succeeded(run_in(folder, "fit", config)));
  edit_first_node([](nlohmann::json& node) { node["metadata"]["stack_trace"] = "line 7"; });
  EXPECT_TRUE(succeeded(run_in(folder, "validate", config, {"--ckpt_path=last"})));
  edit_first_node([](nlohmann::json& node) {
    if (node["target"] == "torch.ops.aten.tanh.default")
      node["target"] = "torch.ops.aten.sigmoid.default";
  });
  EXPECT_TRUE(refused(run_in(folder, "validate", config, {"--ckpt_path=last"}), "model.path"));
  EXPECT_TRUE(refused(
      run_in(folder, "export", config, {"--ckpt_path=last", "--output", folder / "new.pt2"}),
      "model.path"));
}

TEST(TrainedWith, PicturesArePreparedAsInTrainingAndNoneIsDropped) {
  const TempDir folder;
  write_pictures(folder / "train/day", 2, 150);
  write_pictures(folder / "train/night", 2, 0);
  const fs::path config = folder.write("run.yaml", R"(trainer: {max_epochs: 1}
model: Mlp
data: {class_path: ImageFolderData, init_args: {train: train, size: 4}}
)");
  ASSERT_TRUE(succeeded(run_in(folder, "fit", config, {"--data.mean=[0, 0, 0]"})));
  EXPECT_TRUE(refused(run_in(folder, "predict", config, {"--ckpt_path=last"}), "data.mean"));
  fs::create_directory(folder / "train/dusk");
  EXPECT_TRUE(refused(run_in(folder, "fit", config), "dusk: holds no picture"));
  fs::remove(folder / "train/dusk");
  write_pictures(folder / "train", 1, 0);
  EXPECT_TRUE(refused(run_in(folder, "fit", config), "such as 0.png"));
  EXPECT_TRUE(succeeded(run_in(folder, "fit", config, {"--data.skip_unlabelled=true"})));
}

TEST(TrainedWith, TheRareClassOfPicturesIsThePositiveOne) {
  const TempDir folder;
  write_pictures(folder / "cracked", 2, 150);
  write_pictures(folder / "whole", 6, 0);
  ImageFolderData data({.train = folder.path()});
  EXPECT_EQ(data.data_info().positive_class, 0);
  ImageFolderData restored({});
  restored.load_state_dict(data.state_dict());
  EXPECT_EQ(restored.data_info().positive_class, 0);
}

TEST_F(OnTable, LastIsTheNewestRunOfThisConfig) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  const fs::path dogs = inputs.write("dogs.csv", pets_csv());
  const fs::path other = inputs.write("other.yaml", replaced(read_text(config), "pets", "dogs"));
  EXPECT_TRUE(refused(run_in(root, "predict", other, {"--ckpt_path=last"}),
                      "no checkpoint of this config"));
  EXPECT_THAT(run_in(root, "fit", other, {"--ckpt_path=last"}).err, HasSubstr("starts afresh"));
  const auto loaded = [&](const fs::path& own, const fs::path& data) {
    return run_in(root, "validate", own,
                  {"--ckpt_path=last", "--trainer.logger=false", "--data.path", data})
        .err;
  };
  EXPECT_THAT(loaded(config, inputs / "pets.csv"), HasSubstr("version_0"));
  EXPECT_THAT(loaded(config, dogs), HasSubstr("version_0"));
  EXPECT_THAT(loaded(other, dogs), HasSubstr("version_1"));
  EXPECT_THAT(loaded(inputs.write("copy.yaml", read_text(config)), inputs / "pets.csv"),
              HasSubstr("version_0"));
  EXPECT_THAT(
      run_in(root, "export", config, {"--ckpt_path=last", "--output", inputs / "w.safetensors"})
          .out,
      HasSubstr("version_0"));
}

TEST_F(OnTable, FineTuningKeepsTheInputsThatTheWeightsExpect) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  const fs::path more = inputs.write("more.csv", replaced(pets_csv(), ".5,", "0.5,"));
  ASSERT_TRUE(
      succeeded(fit_on(pets_csv(), {"--weights_path", last_of(root), "--data.path", more})));
  const auto mean = [&](int version) {
    return read_safetensors(last_of(root, version)).tensor("data.features.mean");
  };
  EXPECT_TRUE(mean(1).equal(mean(0)));
}

TEST_F(OnTable, AForgottenCheckpointIsRefused) {
  EXPECT_TRUE(refused(fit_on(pets_csv(), {}, "predict"), "ckpt_path"));
  EXPECT_TRUE(succeeded(fit_on(pets_csv(), {}, "validate")));
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  EXPECT_TRUE(refused(fit_on(pets_csv(), {}, "validate"), "ckpt_path"));
  EXPECT_TRUE(succeeded(fit_on(pets_csv(), {"--allow_untrained=true"}, "predict")));
}

TEST(TrainedWith, ACheckpointPredictsWithoutItsAuthorsFiles) {
  const TempDir ours;
  {
    const TempDir author;
    const fs::path rows = write_tensors(
        author / "rows", {{"x", at::arange(12).view({4, 3})}, {"y", at::ones({4, 3}, at::kLong)}});
    const fs::path config = author.write("run.yaml", R"(trainer: {max_steps: 1}
model: {class_path: Lstm, init_args: {hidden_size: 2, max_new_tokens: 1}}
)");
    ASSERT_TRUE(succeeded(
        run_in(author, "fit", config,
               {"--data=TextData", "--data.path", author.write("text", std::string(200, 'a'))})));
    ASSERT_TRUE(
        succeeded(run_in(author, "fit", config, {"--data=TensorData", "--data.train", rows})));
    fs::copy(last_of(author, 0), ours / "text.safetensors");
    fs::copy(last_of(author, 1), ours / "tensors.safetensors");
    fs::copy(rows, ours / "rows");
  }
  const std::string root = "--trainer.default_root_dir=" + ours.path().string();
  EXPECT_TRUE(succeeded(run({"predict", root, "--ckpt_path", ours / "text.safetensors"})));
  EXPECT_TRUE(succeeded(run({"predict", root, "--ckpt_path", ours / "tensors.safetensors",
                             "--data.predict", ours / "rows"})));
}

TEST(TrainedWith, TensorsAreShuffledUnlessTheResumedRunWasNot) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("classifier"));
  ASSERT_TRUE(succeeded(run_in(folder, "fit", config, {"--data.shuffle=false"})));
  EXPECT_THAT(run_in(folder, "fit", config, {"--print_config"}).out, HasSubstr("shuffle: true"));
  EXPECT_THAT(run_in(folder, "fit", config, {"--print_config", "--ckpt_path=last"}).out,
              HasSubstr("shuffle: false"));
}

}  // namespace fulmen::test::trained_with
