#include <ATen/CPUGeneratorImpl.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/mlp.h>

#include "support/data_files.h"
#include "support/noise.h"
#include "support/program.h"
#include "support/regression.h"

namespace fulmen::test {
namespace {

struct WithDropout : Regression {
  WithDropout() : Regression(0.5) {}
};

class Loaded : public testing::Test {
 protected:
  Experiment mlp(Overrides overrides = {}) const {
    overrides.emplace_back("trainer.default_root_dir", root.path());
    return App().load(mlp_config(), overrides);
  }

  TempDir root;
};

TEST_F(Loaded, TrainsAsTheCommandDoesWhateverOthersDraw) {
  ASSERT_TRUE(succeeded(
      run_in(root, "fit", mlp_config(),
             {"--trainer.precision=bf16-mixed", "--weights_path=null", "--seed_everything=4"})));
  const Noise noise;
  mlp({{"trainer.precision", "bf16-mixed"}, {"--weights_path", "null"}, {"seed_everything", "4"}})
      .fit();
  EXPECT_THAT(differences(read_safetensors(last_of(root, 0)), read_safetensors(last_of(root, 1))),
              IsEmpty());
  EXPECT_EQ(read_text(root / "version_0/config.yaml"), read_text(root / "version_1/config.yaml"));
}

TEST_F(Loaded, ValidatesWhatItHasTrainedAndNotItsFirstWeights) {
  Experiment experiment = mlp({{"data.val", mlp_config().parent_path() / "data.safetensors"},
                               {"data.allow_overlap", "true"}});
  const double before = experiment.validate().at("val_loss");
  const double trained = experiment.fit().at("val_loss");
  EXPECT_LT(trained, before);
  EXPECT_EQ(experiment.validate().at("val_loss"), trained);
}

TEST_F(Loaded, StartsASessionWithTheConfigsPrecisionAndLeavesTheHostsNumbers) {
  const fs::path config = root.write("run.yaml", R"(model: WithDropout
trainer: {precision: 16-mixed, max_steps: 2, enable_checkpointing: false, logger: false}
amp: {init_scale: 16}
optimizer: SGD
)");
  at::manual_seed(11);
  Experiment experiment = App().add<WithDropout>("WithDropout").load(config);
  const auto spy = std::make_shared<Spy>();
  experiment.trainer_options().callbacks.push_back(spy);
  const at::Tensor first = experiment.module<WithDropout>().flat_weights();
  FitSession session = experiment.start_fit();
  EXPECT_EQ(session.context().optimizer_name(0), "SGD");
  EXPECT_EQ(session.context().loss_scale(), 16);
  while (session.train(regression_rows(0, 8))) {
  }
  session.finish();
  EXPECT_EQ(spy->outcomes.size(), 2);
  EXPECT_FALSE(experiment.module<WithDropout>().flat_weights().equal(first));
  EXPECT_TRUE(at::rand({4}).equal(at::rand({4}, at::detail::createCPUGenerator(11))));
}

TEST_F(Loaded, RefusesToScoreRandomWeightsOrToDropTheConfigsOptimizer) {
  mlp().fit();
  Overrides options = {{"data.test", mlp_config().parent_path() / "data.safetensors"},
                       {"weights_path", "null"}};
  Experiment experiment = mlp(options);
  EXPECT_THAT(error_of([&] { experiment.test(); }), HasSubstr("would use random weights"));
  EXPECT_THAT(error_of([&] { experiment.trainer().fit(experiment.module(), experiment.data()); }),
              HasSubstr("Pass experiment.run_options()"));
  load_weights(experiment.module(), read_weights(last_of(root)), "last");
  options.emplace_back("allow_untrained", "true");
  EXPECT_NE(experiment.test().at("test_loss"), mlp(options).test().at("test_loss"));
}

TEST_F(Loaded, ASessionMayOutliveItsExperiment) {
  FitSession session = mlp().start_fit();
  EXPECT_TRUE(session.train({{"x", at::ones({2, 49})}, {"y", at::ones({2}, at::kLong)}}));
  EXPECT_GT(session.finish().at("train_loss"), 0);
}

TEST_F(Loaded, SaysWhereAMistakeIs) {
  const fs::path slip = root.write("slip.yaml", "trainer:\n  precison: 16\n");
  EXPECT_THAT(error_of<InputError>([&] { App().load(slip); }),
              AllOf(HasSubstr("slip.yaml:2:3"), HasSubstr("'precision'")));
  EXPECT_THAT(
      error_of<InputError>([&] { App().load(root.write("bare.yaml", "data: TensorData")).fit(); }),
      HasSubstr("no 'model' section"));
  Experiment experiment = mlp({{"model.sizes", "[5, 10]"}, {"weights_path", "null"}});
  EXPECT_THAT(error_of([&] { experiment.module<Gpt>(); }), HasSubstr("is a Mlp, but"));
  EXPECT_THAT(error_of([&] { experiment.fit(); }), HasSubstr("command line: option 'model.sizes'"));
  EXPECT_THAT(error_of([&] { experiment.trainer_options(); }), HasSubstr("built already"));
}

struct Constant : Metric {
  void update(MetricState& state, const at::Tensor& /*preds*/,
              const at::Tensor& /*target*/) const override {
    state.add("count", at::ones({}));
  }
  at::Tensor compute(const MetricState& /*state*/) const override { return at::full({}, 7.0); }
};

TEST_F(Loaded, KnowsOnlyItsOwnAppsMetrics) {
  const Overrides own = {{"model.train_metrics", "[seven]"},
                         {"trainer.default_root_dir", root.path()}};
  EXPECT_EQ(App().add<Constant>("seven").load(mlp_config(), own).fit().at("train_seven"), 7);
  EXPECT_THAT(error_of([&] { App().load(mlp_config(), own); }), HasSubstr("is no metric"));
}

}  // namespace
}  // namespace fulmen::test
