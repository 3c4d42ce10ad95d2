// A culprit of each kind is planted in one of six layers, and must come first.
#include <fulmen/core/formats/safetensors.h>
#include <torch/nn/modules/linear.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

struct Planted : Module {
  struct Options {
    std::string kind;
    void describe(Schema& schema) { schema.field("kind", kind, ""); }
  };
  explicit Planted(const Options& options) : kind(options.kind) {
    for (const char* name : {"a", "b", "<culprit>", "c", "d", "e"})
      layers.emplace_back(
          register_module(name, torch::nn::Linear(torch::nn::LinearOptions(32, 32).bias(false))));
    const at::Tensor weight = layers[2]->weight.data();
    // Large weights that cancel, since both halves of the input are the same.
    if (kind == "output")
      weight.add_(at::cat({at::full({32, 16}, 30), at::full({32, 16}, -30)}, 1));
    // The same for the halves of the gradient.
    if (kind == "gradient") weight.add_(at::cat({at::full({16, 32}, 30), at::full({16, 32}, -30)}));
    if (kind == "headroom") weight.mul_(2e4);
    if (kind == "underflow") weight.narrow(1, 0, 20).mul_(1e-9);
  }

  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    at::Tensor x = batch["x"];
    for (torch::nn::Linear& layer : layers) {
      const bool is_culprit = &layer == &layers[2];
      if (is_culprit && kind == "output") x = x.narrow(1, 0, 16).repeat({1, 2});
      x = layer(x);
      if (is_culprit && kind == "gradient")
        x = (x.narrow(1, 0, 16) + x.narrow(1, 16, 16)).repeat({1, 2});
      x = at::layer_norm(x, {32});
    }
    return at::mse_loss(x, batch["x"]);
  }
  Optimizers configure_optimizers() override {
    return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 0});
  }

  std::string kind;
  std::vector<torch::nn::Linear> layers;
};

Result rank_layers(const TempDir& folder, const std::string& kind, const std::string& precision) {
  seed_everything(1);
  write_safetensors(folder / "x.safetensors", [] {
    State state;
    state.set_tensor("x", at::randn({64, 32}));
    return state;
  }());
  App app;
  app.add<Planted>("Planted");
  return run(
      {"compare", "--layers=true", "--precisions", precision, "--model=Planted", "--model.kind",
       kind, "--data=TensorData", "--data.train", folder / "x.safetensors", "--data.batch_size=16",
       "--trainer.default_root_dir", folder.path(), "--trainer.accelerator", test_accelerator()},
      app);
}

TEST(CompareLayers, PutsEachKindOfCulpritFirst) {
  const TempDir folder;
  for (const std::string precision : {"16-mixed", "O2", "bf16-mixed", "bf16-true", "fp8-mixed"}) {
    for (const auto& [kind, line] :
         {std::pair("output", "Largest output error"),
          std::pair("gradient", "Largest gradient error"), std::pair("headroom", "Least headroom"),
          std::pair("underflow", "Most underflow")}) {
      const Result result = rank_layers(folder, kind, precision);
      ASSERT_TRUE(succeeded(result));
      // bfloat16 has float32's range.
      const bool is_harmless = precision.starts_with("bf16") && kind == std::string("underflow");
      EXPECT_THAT(result.out, HasSubstr(line + std::string(is_harmless ? ": none" : ": <culprit>")))
          << kind;
      if (std::string_view(line).ends_with("error")) {
        EXPECT_THAT(result.out, ContainsRegex("underflow\n *<culprit> ")) << kind;
      }
    }
  }
}

TEST(CompareLayers, FindsNothingWrongWithAnLstm) {
  const TempDir folder;
  const Result result =
      run_in(folder, "compare", source_path("configs/lstm.yaml"),
             {"--layers=true", "--batches=1", "--precisions=16-mixed,bf16-mixed,O2", "--data.path",
              source_path("LICENSE"), "--data.exclude=[]", "--data.batch_size=2",
              "--trainer.accelerator", test_accelerator()});
  ASSERT_TRUE(succeeded(result));
  EXPECT_THAT(result.out,
              testing::AllOf(HasSubstr(" lstm "), testing::Not(HasSubstr("overflows"))));
}

TEST(CompareLayers, IsDrawnByTheReport) {
  const TempDir folder;
  ASSERT_TRUE(succeeded(rank_layers(folder, "output", "16-mixed,bf16-mixed")));
  ASSERT_TRUE(succeeded(run({"report", folder / "version_0", "--output", folder / "page.html"})));
  EXPECT_THAT(read_text(folder / "page.html"),
              ContainsRegex("<h3>bf16-mixed</h3>\n[^\n]*\n[^\n]*\n<tr><td>&#60;culprit&#62;</"
                            "td><td>[a-z]*</td><td><svg"));
}

}  // namespace
}  // namespace fulmen::test
