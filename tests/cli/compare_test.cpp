#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/linear.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// With a tiny `size`, its gradients flush to zero in float16 unless the loss is scaled.
struct Faint : Module {
  struct Options {
    double size = 1;
    // Added to val_loss in 16 bits, and for each seed in every precision.
    double penalty = 0;
    double per_seed = 0;
    // Added for each seed, in 16 bits only.
    double erratic = 0;
    double hard_batch = 1;
    std::string second_metric = "val_acc";
    void describe(Schema& schema) {
      schema.field("size", size, "");
      schema.field("penalty", penalty, "");
      schema.field("per_seed", per_seed, "");
      schema.field("erratic", erratic, "");
      schema.field("hard_batch", hard_batch, "");
      schema.field("second_metric", second_metric, "");
    }
  };
  explicit Faint(const Options& chosen) : options(chosen) {
    // Not from LibTorch's generator, so that seeding alone would not give equal starts.
    static double start = 0;
    linear->bias.data().fill_(start += 0.01);
  }

  at::Tensor error_on(const Batch& batch) {
    return at::mse_loss(linear->forward(batch["x"]), batch["x"].sum(1, true));
  }
  Loss training_step(const Batch& batch, int64_t index) override {
    return error_on({{"x", batch["x"] * (index == 7 ? options.hard_batch : 1)}}) * options.size;
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    const auto seed = static_cast<double>(at::detail::getDefaultCPUGenerator().current_seed());
    const bool in_16_bits = context().options().precision != "32-true";
    const double extra =
        options.per_seed * seed + (in_16_bits ? options.penalty + options.erratic * seed : 0);
    log("val_loss", 1 + error_on(batch) + extra);
    log(options.second_metric, 1 + extra);
  }
  Optimizers configure_optimizers() override {
    return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 0.1 / options.size});
  }

  Options options;
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(4, 1));
};

struct Points : DataModule {
  std::optional<DataLoader> train_dataloader() override {
    return DataLoader({{"x", x}}, {.batch_size = 8, .shuffle = true});
  }
  std::optional<DataLoader> val_dataloader() override {
    return DataLoader({{"x", x}}, {.batch_size = 64});
  }
  at::Tensor x = at::randn({64, 4});
};

class Compare : public testing::Test {
 protected:
  Result compare(const std::vector<std::string>& arguments) const {
    return run_in(folder, "compare",
                  folder.write("run.yaml",
                               "{seed_everything: 0, model: Faint, data: Points, trainer: "
                               "{max_epochs: 5, log_every_n_steps: 1}}"),
                  arguments, App().add<Faint>("Faint").add<Points>("Points"));
  }
  static auto verdict(const std::string& precision, const std::string& word) {
    return testing::ContainsRegex("\n  " + precision + " [^\n]*  " + word + "\n");
  }

  TempDir folder;
};

TEST_F(Compare, PassesWhenTheScaleSavesSmallGradientsAndFailsWithoutIt) {
  const Result scaled = compare({"--precisions", "32,16-mixed,O2", "--model.size=1e-8"});
  EXPECT_TRUE(succeeded(scaled));
  EXPECT_THAT(
      scaled.out,
      AllOf(testing::ContainsRegex("precision +train_loss +val_acc +val_loss +distance +spread "
                                   "+skipped +ms/step +peak MB"),
            verdict("32-true", "reference"), verdict("16-mixed", "same"), verdict("O2", "same")));
  EXPECT_THAT(read_text(folder / "version_0/losses.svg"),
              AllOf(HasSubstr(">O2</text>"), Not(HasSubstr("nan"))));

  const Result unscaled =
      compare({"--precisions=32,16,bf16", "--model.size=1e-8", "--amp.loss_scale=1", "--seeds=2"});
  EXPECT_EQ(unscaled.status, 1);
  EXPECT_THAT(unscaled.out, AllOf(verdict("16-mixed", "WORSE"), verdict("bf16-mixed", "same")));
}

TEST_F(Compare, StartsEachPrecisionFromTheSameWeightsAndOrder) {
  ASSERT_TRUE(succeeded(compare({"--precisions", "[32-true, O0]", "--seeds", "2"})));
  const auto metrics = [&](const std::string& run) {
    return read_text(folder / "version_0" / run / "metrics.csv");
  };
  EXPECT_EQ(metrics("32-true/version_0"), metrics("O0/version_0"));
  EXPECT_EQ(metrics("32-true/version_1"), metrics("O0/version_1"));
  EXPECT_NE(metrics("O0/version_0"), metrics("O0/version_1"));
}

TEST_F(Compare, WeighsADifferenceAgainstTheToleranceAndTheSpread) {
  const auto with = [&](std::vector<std::string> more) {
    more.insert(more.end(), {"--precisions=32,bf16", "--model.penalty=0.3"});
    return compare(more);
  };
  EXPECT_EQ(with({}).status, 1);
  EXPECT_THAT(with({"--tolerance=0.4"}).out, verdict("bf16-mixed", "same"));
  EXPECT_THAT(with({"--metric=val_acc"}).out, verdict("bf16-mixed", "better"));
  EXPECT_EQ(with({"--seeds=3", "--model.per_seed=0.1"}).status, 1);
  const Result noisy = with({"--seeds=3", "--model.per_seed=0.2"});
  EXPECT_TRUE(succeeded(noisy));
  EXPECT_THAT(noisy.out, verdict("bf16-mixed", "within the spread"));
}

TEST_F(Compare, TellsFromAMetricsNameWhichWayIsBetterOrSaysThatItCannot) {
  const auto by = [&](const std::string& name, const std::string& mode = "null") {
    return compare({"--precisions=32,bf16", "--trainer.max_epochs=1", "--model.second_metric", name,
                    "--metric", name, "--mode", mode});
  };
  for (const char* name : {"val_auroc", "val/BinaryF1Score", "mAP"})
    EXPECT_THAT(by(name).out, HasSubstr("higher is better")) << name;
  for (const char* name : {"dice_loss", "val_mape"})
    EXPECT_THAT(by(name).out, HasSubstr("lower is better")) << name;
  EXPECT_THAT(by("heatmap").err, HasSubstr("option 'mode' is needed"));
  EXPECT_THAT(by("heatmap", "max").out, HasSubstr("higher is better"));
}

TEST_F(Compare, KeepsParametersThatShareMemoryTogether) {
  struct Twins : Probe {
    Twins() { twin.set_data(w.data()); }
    Loss training_step(const Batch& /*batch*/, int64_t /*index*/) override {
      EXPECT_TRUE(twin.is_alias_of(w));
      return (w + twin).square() * 0.001;
    }
    at::Tensor twin = register_parameter("twin", at::zeros({1}));
  };
  EXPECT_TRUE(
      succeeded(run_in(folder, "compare", folder.write("run.yaml", "{model: Twins, data: Points}"),
                       {"--precisions=32,O2", "--trainer.max_steps=2"},
                       App().add<Twins>("Twins").add<Points>("Points"))));
}

TEST_F(Compare, DoesNotLetAnErraticPrecisionExcuseItself) {
  EXPECT_THAT(
      compare({"--precisions=32,bf16", "--seeds=3", "--model.penalty=1", "--model.erratic=5"}).out,
      verdict("bf16-mixed", "WORSE"));
}

TEST_F(Compare, GivesAmpOptionsToThePrecisionsThatCanUseThem) {
  const Result result = compare({"--precisions=32,O2", "--amp.master_weights=false",
                                 "--amp.dtype=bfloat16", "--amp.stochastic_rounding=true"});
  EXPECT_THAT(result.out, verdict("O2:bfloat16", "same"));
  EXPECT_EQ(rows_with(folder / "version_0/O2/version_0/metrics.csv", "val_loss").back().at("step"),
            39);
}

TEST_F(Compare, DoesNotCountOverflowingOnHardBatchesAsAGain) {
  const Result result =
      compare({"--precisions=32,16", "--model.hard_batch=1e6", "--amp.cure_overflows=false",
               "--metric=train_loss", "--trainer.gradient_clip_val=1"});
  EXPECT_THAT(result.out,
              AllOf(verdict("16-mixed", "FAILED"), HasSubstr("train_loss is not finite")));
}

TEST_F(Compare, GoesOnAfterARunThatFails) {
  const Result result = compare(
      {"--precisions=32,16-true,bf16", "--model.size=1e9", "--amp.max_consecutive_skips=3"});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.out, AllOf(verdict("16-true", "FAILED"), verdict("bf16-mixed", "same"),
                                HasSubstr("16-true failed: 3 steps in a row")));
}

TEST_F(Compare, RefusesMistakesBeforeItTrains) {
  const std::map<std::string, std::string> mistakes = {
      {"--precisions=32,16-mxed", "Did you mean '16-mixed'?"},
      {"--precisions=16,fp16", "lists 16-mixed twice"},
      {"--precisions=O2", "at least two"},
      {"--metric=val_los", "Did you mean 'val_loss'?"},
      {"--metric=test_loss", "has nothing for 'test'"},
      {"--trainer.max_time=00:00:01:00", "Use max_steps"},
      {"--seeds=0", "must be at least 1"},
      {"--ckpt_path=last", "Use weights_path"},
      {"--model.size=x", "must be a number"},
      {"--amp.master_weights=true", "makes no sense under 32-true"}};
  for (const auto& [argument, message] : mistakes) {
    const Result result = compare({argument});
    EXPECT_EQ(result.status, 2) << argument;
    EXPECT_THAT(result.err, HasSubstr(message));
    EXPECT_FALSE(fs::exists(folder / "version_0"));
  }
}

}  // namespace
}  // namespace fulmen::test
