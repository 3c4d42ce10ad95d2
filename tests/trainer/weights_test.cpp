#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>

#include "support/data_files.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// The twin of the model in reference/make_torch_files.py.
struct Saved : Module {
  Loss training_step(const Batch& /*batch*/, int64_t /*index*/) override { return {}; }
  void validation_step(const Batch& /*batch*/, int64_t /*index*/) override {}
  void load(const RunOptions& run) { Trainer(quiet()).validate(*this, gradients_of({1}), run); }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(3, 2));
  at::Tensor count = register_buffer("count", at::zeros({}, at::kLong));
};

fs::path torch_file(const std::string& name) {
  return source_path("tests/reference/torch_files/" + name + ".pt");
}

std::string refusal_of(const RunOptions& run) {
  return error_of<InputError>([&] { Saved().load(run); });
}

TEST(TorchSave, IsReadInEachOfItsForms) {
  for (const char* name : {"state_dict", "parameters", "bfloat16", "views", "wrapped", "lightning",
                           "protocol_5", "legacy", "own_key", "nested", "compiled_part"}) {
    Saved module;
    module.load({.weights_path = torch_file(name)});
    EXPECT_TRUE(module.layer->weight.equal(at::arange(6.0).view({2, 3}))) << name;
    EXPECT_TRUE(module.layer->bias.equal(at::tensor({-1.0F, -2.0F}))) << name;
    EXPECT_EQ(module.count.item<int64_t>(), 7) << name;
  }
}

TEST(TorchSave, RunsNoCode) {
  EXPECT_THAT(refusal_of({.weights_path = torch_file("code")}),
              HasSubstr("'extra' is a call of posix.mkdir, not a plain tensor"));
  EXPECT_FALSE(fs::exists("code-ran"));
  EXPECT_THAT(refusal_of({.weights_path = torch_file("whole_model")}),
              AllOf(HasSubstr("__main__.Model"), HasSubstr("model.state_dict()")));
}

TEST(TorchSave, IsNoCheckpointToResume) {
  EXPECT_THAT(refusal_of({.ckpt_path = torch_file("lightning")}),
              HasSubstr("pass it as weights_path"));
}

TEST(TorchSave, IsRefusedWhenCut) {
  const TempDir folder;
  for (const char* name : {"state_dict", "legacy"}) {
    const std::string whole = read_text(torch_file(name));
    for (size_t size = 0; size < whole.size(); size += 13) {
      EXPECT_THAT(refusal_of({.weights_path = folder.write("cut.pt", whole.substr(0, size))}),
                  HasSubstr("cut.pt: cannot be read"))
          << size;
    }
  }
}

TEST(Weights, ThatDoNotFitAreRefusedByName) {
  const TempDir folder;
  State file;
  file.set_tensor("w", at::ones({3}));
  file.set_tensor("extra", at::ones({1}));
  write_safetensors(folder / "w.safetensors", file);
  Probe probe(2);
  probe.register_parameter("bias", at::zeros({1}));
  Trainer trainer(quiet());
  EXPECT_THAT(error_of<InputError>([&] {
                trainer.validate(probe, gradients_of({1}),
                                 {.weights_path = folder / "w.safetensors"});
              }),
              AllOf(HasSubstr("'w' is [3] in the file but [2] in the model"),
                    HasSubstr("the model has no 'extra'"), HasSubstr("the file lacks 'bias'")));
  EXPECT_THAT(error_of<InputError>([&] {
                trainer.validate(probe, gradients_of({1}), {.ckpt_path = folder / "w.safetensors"});
              }),
              HasSubstr("pass it as weights_path"));
  EXPECT_EQ(probe.moved(), 0);
}

TEST(Weights, UnderAPrefixLoadByTheOptionThatTheErrorSuggests) {
  for (const auto& [file, prefix] : std::map<std::string, std::string>{
           {"submodule", "model."}, {"two_networks", "generator."}}) {
    EXPECT_THAT(refusal_of({.weights_path = torch_file(file)}),
                HasSubstr("set 'weights_prefix: " + prefix + "'"));
    Saved module;
    module.load({.weights_path = torch_file(file), .weights_prefix = prefix});
    EXPECT_EQ(module.count.item<int64_t>(), 7) << file;
  }
  EXPECT_THAT(refusal_of({.weights_path = torch_file("submodule"), .weights_prefix = "modle."}),
              HasSubstr("Did you mean 'model.'?"));
}

TEST(Weights, ThatFitInPartLoadInPartIfNotStrict) {
  const TempDir folder;
  const fs::path path = write_tensors(folder / "w.safetensors", {{"layer.weight", at::ones({5, 3})},
                                                                 {"layer.bias", at::ones({2})},
                                                                 {"extra", at::ones({1})}});
  EXPECT_THAT(refusal_of({.weights_path = path}), HasSubstr("weights_strict: false"));
  Saved module;
  const at::Tensor before = module.layer->weight.clone();
  EXPECT_THAT(stderr_of([&] { module.load({.weights_path = path, .weights_strict = false}); }),
              AllOf(HasSubstr("'layer.weight' is [5, 3]"), HasSubstr("no 'extra'"),
                    HasSubstr("lacks 'count'")));
  EXPECT_TRUE(module.layer->bias.equal(at::ones({2})));
  EXPECT_TRUE(module.layer->weight.equal(before));
  EXPECT_THAT(refusal_of({.weights_path = torch_file("submodule"), .weights_strict = false}),
              HasSubstr("weights_prefix"));
}

TEST(Weights, NeedNotHoldBatchNormsCounter) {
  const TempDir folder;
  Probe probe;
  const auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(1));
  std::map<std::string, at::Tensor> tensors;
  for (const char* name :
       {"w", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"})
    tensors[name] = at::full({1}, 3.0);
  Trainer(quiet()).validate(probe, gradients_of({1}),
                            {.weights_path = write_tensors(folder / "w.safetensors", tensors)});
  EXPECT_EQ(norm->running_mean.item<double>(), 3);
}

TEST(Weights, ComeFromLibTorchsOwnSave) {
  const TempDir folder;
  const auto saved = std::make_shared<Saved>();
  saved->count.fill_(7);
  torch::save(saved, (folder / "model.pt").string());
  Saved module;
  module.load({.weights_path = folder / "model.pt"});
  EXPECT_TRUE(module.layer->weight.equal(saved->layer->weight));
  EXPECT_EQ(module.count.item<int64_t>(), 7);
}

}  // namespace
}  // namespace fulmen::test
