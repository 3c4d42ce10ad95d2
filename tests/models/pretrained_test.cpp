// tests/against_transformers.py has transformers itself read and write such folders.
#include <fulmen/models/gpt.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/tokenizers.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class Pretrained : public testing::Test {
 protected:
  Pretrained() {
    write_tokenizer(folder, {"t h", "th e"});
    original.save_pretrained(folder.path());
  }

  Result fine_tune(std::vector<std::string> more = {}) const {
    more.insert(more.begin(),
                {"--model.pretrained", folder.path(), "--data.tokenizer", folder.path(),
                 "--data.path", text, "--trainer.max_steps=3", "--lr_scheduler=null"});
    return run_in(runs, "fit", source_path("configs/finetune_gpt2.yaml"), more);
  }
  Result export_to(const fs::path& output) const {
    return run({"export", "--ckpt_path", last_of(runs), "--output", output});
  }
  std::string error_with(const std::string& key, const nlohmann::json& value) const {
    const std::string before = read_text(folder / "config.json");
    auto config = nlohmann::json::parse(before);
    config[key] = value;
    folder.write("config.json", config.dump());
    const std::string error =
        error_of<InputError>([&] { const Gpt gpt({.pretrained = folder.path()}); });
    folder.write("config.json", before);
    return error;
  }

  TempDir folder;
  TempDir runs;
  fs::path text = runs.write("text.txt", read_text(source_path("LICENSE")));
  Gpt original{{.vocab_size = 259,
                .block_size = 128,
                .n_layer = 1,
                .n_head = 2,
                .n_embd = 8,
                .bias = false}};
};

TEST_F(Pretrained, ComesBackFromItsFolderWithTheSameLogits) {
  const at::Tensor tokens = at::arange(250, 259).unsqueeze(0);
  Gpt loaded({.pretrained = folder.path(), .block_size = 16});
  EXPECT_TRUE(at::allclose(loaded.forward(tokens), original.forward(tokens), 1e-5, 1e-6));
  EXPECT_THAT(read_safetensors(folder / "model.safetensors")
                  .tensor("transformer.h.0.attn.c_attn.weight")
                  .sizes(),
              ElementsAre(8, 24));
}

TEST_F(Pretrained, RefusesWhatItWouldComputeWrongly) {
  EXPECT_THAT(error_with("model_type", "llama"), HasSubstr("'model_type' is \"llama\""));
  EXPECT_THAT(error_with("activation_function", "relu"), HasSubstr("needs gelu_new or gelu"));
  EXPECT_THAT(error_with("scale_attn_by_inverse_layer_idx", true), HasSubstr("needs false"));
  EXPECT_THAT(error_with("n_head", 3), HasSubstr("a multiple of n_head"));
  EXPECT_THAT(error_with("n_layer", "two"), HasSubstr("a whole number"));
  EXPECT_THAT(error_with("n_layer", 2), HasSubstr("the file lacks 'h.1."));
  EXPECT_THAT(fine_tune({"--model.n_layer=4"}).err,
              HasSubstr("is 4, but the pretrained model's is 1"));
  EXPECT_THAT(fine_tune({"--model.pretrained=distilbert/distilgpt2"}).err,
              HasSubstr("hf download"));
  EXPECT_THAT(fine_tune({"--data.tokenizer=null"}).err, HasSubstr("Set data.tokenizer"));
}

TEST_F(Pretrained, IsFineTunedAndExportedWithItsMastersThoughTheTextIsGone) {
  ASSERT_TRUE(succeeded(fine_tune({"--trainer.precision=O2"})));
  fs::remove(text);
  const State trained = read_weights(last_of(runs));
  ASSERT_TRUE(succeeded(export_to(runs / "out/plain.safetensors")));
  EXPECT_THAT(differences(read_safetensors(runs / "out/plain.safetensors"), trained), IsEmpty());

  ASSERT_TRUE(succeeded(export_to(runs / "out/folder")));
  const Gpt exported({.pretrained = runs / "out/folder"});
  for (const auto& parameter : exported.named_parameters())
    EXPECT_TRUE(parameter->equal(trained.tensor(parameter.key()))) << parameter.key();
  EXPECT_FALSE(trained.tensor("wte.weight").equal(original.named_parameters()["wte.weight"]));
  EXPECT_EQ(read_text(runs / "out/folder/merges.txt"), read_text(folder / "merges.txt"));
}

TEST_F(Pretrained, IsExportedAsItWasTrainedWhateverTheConfigFileSays) {
  ASSERT_TRUE(
      succeeded(fine_tune({"--model.pretrained=null", "--model.vocab_size=259",
                           "--model.block_size=128", "--model.n_embd=8", "--model.n_head=8"})));
  ASSERT_TRUE(succeeded(run_in(runs, "export", source_path("configs/finetune_gpt2.yaml"),
                               {"--ckpt_path=last", "--output", runs / "out"})));
  EXPECT_THAT(read_text(runs / "out/config.json"), HasSubstr(R"("n_head": 8)"));
  EXPECT_THAT(run({"validate", "--ckpt_path", last_of(runs), "--model.n_head=2"}).err,
              HasSubstr("'model.n_head' is 2, but the checkpoint was trained with 8"));

  const Result sampled = run({"predict", "--model=Gpt", "--model.pretrained", runs / "out",
                              "--model.max_new_tokens=2", "--data=TextData", "--data.tokenizer",
                              runs / "out", "--data.prompts=[A] the", "--trainer.fast_dev_run=1"});
  EXPECT_THAT(sampled.out, testing::StartsWith("[A] the"));
  EXPECT_THAT(sampled.err, Not(HasSubstr("warning")));
}

TEST_F(Pretrained, ExportReplacesNothingAndKeepsFoldersForGpt) {
  ASSERT_TRUE(succeeded(run_in(runs, "fit", mlp_config())));
  EXPECT_THAT(export_to(folder / "model.safetensors").err, HasSubstr("is there already"));
  EXPECT_THAT(export_to(folder.path()).err, HasSubstr("is there already"));
  EXPECT_THAT(export_to(runs / "new").err, HasSubstr("end the name in .safetensors"));
  EXPECT_FALSE(fs::exists(runs / "new"));
  EXPECT_THAT(export_to(runs / "new.pt").err, HasSubstr("does not write"));
  EXPECT_THAT(run({"export", "--output", runs / "new.safetensors"}).err,
              HasSubstr("'ckpt_path' is required"));
  EXPECT_TRUE(succeeded(run_in(runs, "export", mlp_config(),
                               {"--ckpt_path=last", "--output", runs / "new.safetensors"})));
}

}  // namespace
}  // namespace fulmen::test
