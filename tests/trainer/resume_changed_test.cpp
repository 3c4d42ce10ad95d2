#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class Changed : public testing::Test {
 protected:
  Result fit_to(int steps, std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"--ckpt_path=last", "--trainer.max_steps=" + std::to_string(steps)});
    Result result = run_in(root, "fit", mlp_config(), more);
    EXPECT_TRUE(succeeded(result));
    return result;
  }
  std::vector<double> logged(int version, const std::string& name) const {
    return column_of(rows_with(root / ("version_" + std::to_string(version)) / "metrics.csv", name),
                     name);
  }

  TempDir root;
};

TEST_F(Changed, OptionsAreReportedKeyByKeyAndHold) {
  fit_to(2, {"--trainer.precision=16-mixed", "--amp.init_scale=4", "--optimizer.lr=0.5"});
  const Result result =
      fit_to(5, {"--trainer.precision=O2", "--amp.init_scale=4", "--amp.growth_interval=1",
                 "--optimizer.lr=0.25", "--trainer.callbacks=ZClip"});
  EXPECT_THAT(result.err,
              HasSubstr("hold:\n  amp.growth_interval: 2000 -> 1\n  optimizer.init_args.lr: 0.5 -> "
                        "0.25\n  trainer.callbacks.ZClip.class_path: none -> ZClip\n  "
                        "trainer.max_steps: 2 -> 5\n  trainer.precision: 16-mixed -> O2\n"));
  EXPECT_THAT(logged(1, "loss_scale"), ElementsAre(4, 8, 16));
  EXPECT_THAT(logged(1, "lr"), testing::Each(0.25));
  fit_to(6, {"--trainer.precision=bf16-mixed"});
  EXPECT_THAT(logged(2, "loss_scale"), ElementsAre(1));
}

TEST_F(Changed, NothingIsReportedForTheSameConfigEvenWithoutASeed) {
  fit_to(2);
  EXPECT_THAT(fit_to(2).err, Not(HasSubstr("changed")));
  EXPECT_EQ(read_text(root / "version_1/config.yaml"), read_text(root / "version_0/config.yaml"));
}

TEST_F(Changed, OptionsAreReportedWithoutAConfigToo) {
  Probe probe;
  const auto fit_in = [&](const char* precision) {
    Trainer({.precision = precision, .max_epochs = 1, .default_root_dir = root.path()})
        .fit(probe, gradients_of({1}), {}, {.ckpt_path = "last"});
  };
  fit_in("16");
  EXPECT_THAT(stderr_of([&] { fit_in("bf16"); }),
              HasSubstr("trainer.precision: 16-mixed -> bf16-mixed"));
}

TEST_F(Changed, BatchSizeGoesOnFromTheSameSample) {
  std::vector<double> seen;
  Probe probe;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    for (const at::Tensor& value : batch["g"].unbind()) seen.push_back(value.item<double>());
    return probe.w * 1;
  };
  for (const auto& [batch_size, steps] : {std::pair(2, 2), std::pair(4, -1)}) {
    Trainer({.max_epochs = 1, .max_steps = steps, .default_root_dir = root.path()})
        .fit(probe,
             DataLoader({{"g", at::arange(9.0)}}, {.batch_size = batch_size, .shuffle = true}), {},
             {.ckpt_path = "last"});
  }
  EXPECT_THAT(seen, testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8));
}

TEST_F(Changed, EarlyStoppingStaysStoppedUntilItsPatienceIsRaised) {
  const auto with_patience = [](const char* checks) {
    return std::vector<std::string>{
        "--trainer.callbacks={class_path: EarlyStopping, init_args: {monitor: train_loss, "
        "min_delta: 9}}",
        "--trainer.callbacks.patience", checks, "--trainer.max_epochs=9"};
  };
  fit_to(-1, with_patience("1"));
  fit_to(-1, with_patience("1"));
  fit_to(-1, with_patience("2"));
  EXPECT_EQ(logged(0, "epoch").back(), 1);
  EXPECT_THAT(logged(1, "epoch"), IsEmpty());
  EXPECT_THAT(logged(2, "epoch"), AllOf(Not(IsEmpty()), testing::Each(2)));
}

TEST_F(Changed, ScheduleStandsWhereItWouldHaveComeTo) {
  const auto halving = [](const char* interval) {
    return std::vector<std::string>{"--optimizer.lr=1e-3",      "--lr_scheduler=ExponentialLR",
                                    "--lr_scheduler.gamma=0.5", "--trainer.limit_train_batches=2",
                                    "--lr_scheduler.interval",  interval};
  };
  fit_to(4, halving("step"));
  fit_to(5, halving("epoch"));
  EXPECT_THAT(logged(1, "lr"), ElementsAre(1e-3 / 4));
}

TEST_F(Changed, PlateauForgetsTheBestOfAnotherMetric) {
  const auto watching = [](const char* metric) {
    return std::vector<std::string>{
        "--optimizer.lr=0.01",
        "--lr_scheduler={class_path: ReduceLROnPlateau, interval: step, init_args: {patience: 0}}",
        "--lr_scheduler.mode=min", "--lr_scheduler.monitor", metric};
  };
  fit_to(1, watching("step_skipped"));
  fit_to(3, watching("loss_scale"));
  EXPECT_THAT(logged(1, "lr"), ElementsAre(0.01, 0.01));
}

TEST_F(Changed, FewerCheckpointsAreKeptAndAFixedLogFolderIsReused) {
  for (const auto& [steps, kept] : {std::pair(3, "-1"), std::pair(4, "1")}) {
    fit_to(steps,
           {"--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.every_n_train_steps=1",
            "--trainer.callbacks.dirpath", root / "kept", "--trainer.callbacks.save_top_k", kept,
            "--trainer.logger=CSVLogger", "--trainer.logger.save_dir", root.path(),
            "--trainer.logger.version=fixed"});
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(root / "kept"), {}), 1);
  EXPECT_EQ(rows_with(root / "lightning_logs/fixed/metrics-1.csv", "lr").size(), 3);
  EXPECT_EQ(rows_with(root / "lightning_logs/fixed/metrics.csv", "lr").size(), 1);
}

TEST_F(Changed, PlaceOfTheRunsIsFollowedAndTheFirstWeightsMayBeGone) {
  fit_to(2);
  const TempDir copy;
  fs::copy(root.path(), copy.path(), fs::copy_options::recursive);
  const fs::path before = fs::current_path();
  fs::current_path(copy.path());
  const Result result =
      run({"fit", "--ckpt_path=last", "--weights_path=gone", "--trainer.max_steps=3"});
  fs::current_path(before);
  EXPECT_THAT(result.err, HasSubstr("Resuming from " + last_of(copy).string()));
  EXPECT_TRUE(fs::exists(last_of(copy, 1)));
}

struct Pair : Module {
  Pair(const std::vector<std::string>& names, int64_t size) {
    for (const std::string& name : names) register_parameter(name, at::zeros({size}));
  }
  Loss training_step(const Batch& /*batch*/, int64_t /*index*/) override {
    return ((named_parameters()["a"] - 1).pow(4) + 3 * (named_parameters()["b"] + 2).cosh()).sum();
  }
};

// LibTorch saves it by position, with its options.
struct UsersAdam : torch::optim::Adam {
  using Adam::Adam;
};

// Its state goes by position too.
struct Heavy : torch::optim::Optimizer, Stateful {
  Heavy(const std::vector<at::Tensor>& parameters, double lr)
      : Optimizer(parameters, std::make_unique<torch::optim::AdamOptions>(lr)) {}
  at::Tensor step(LossClosure /*closure*/) override {
    const auto& group = param_groups_.front();
    for (int64_t index = 0; index < 2; ++index) {
      const at::Tensor& weight = group.params()[index];
      weight.detach().sub_(speeds[index].add_(weight.grad()), group.options().get_lr());
    }
    return {};
  }
  State state_dict() const override {
    State state;
    state.set_tensor("speeds", speeds);
    return state;
  }
  void load_state_dict(const State& state) override { speeds = state.tensor("speeds"); }

  at::Tensor speeds = at::zeros({2, 1});
};

class ChangedOptimizer : public Changed, public testing::WithParamInterface<std::string> {
 protected:
  static at::Tensor fit_pair(const TempDir& folder, const std::vector<std::string>& names,
                             int64_t steps, double lr = 0.01, int64_t size = 1) {
    Pair pair(names, size);
    const auto make = [&](const auto& /*groups*/) -> std::unique_ptr<torch::optim::Optimizer> {
      namespace stock = torch::optim;
      if (GetParam() == "builtin")
        return std::make_unique<Adam>(pair.parameters(), AdamOptions{.lr = lr});
      if (GetParam() == "stock") return std::make_unique<stock::Adam>(pair.parameters(), lr);
      if (GetParam() == "archived") return std::make_unique<UsersAdam>(pair.parameters(), lr);
      if (GetParam() == "stateful") return std::make_unique<Heavy>(pair.parameters(), lr);
      return std::make_unique<stock::LBFGS>(pair.parameters(), stock::LBFGSOptions(lr).max_iter(3));
    };
    Trainer({.max_steps = steps, .default_root_dir = folder.path()})
        .fit(pair, gradients_of({1}), {}, {.ckpt_path = "last", .optimizer = make});
    return at::cat({pair.named_parameters()["a"], pair.named_parameters()["b"]});
  }
};

INSTANTIATE_TEST_SUITE_P(OfAnyKind, ChangedOptimizer,
                         testing::Values("builtin", "stock", "archived", "stateful", "LBFGS"));

TEST_P(ChangedOptimizer, MatchesReorderedParametersByName) {
  fit_pair(root, {"a", "b"}, 3);
  EXPECT_TRUE(fit_pair(root, {"b", "a"}, 6).equal(fit_pair(TempDir(), {"a", "b"}, 6)));
  // An archive of LibTorch's is a zip file with TorchScript in it.
  EXPECT_THAT(read_text(last_of(root)), Not(HasSubstr("__torch__")));
}

TEST_P(ChangedOptimizer, TakesTheNewRate) {
  const at::Tensor before = fit_pair(root, {"a", "b"}, 3);
  EXPECT_TRUE(fit_pair(root, {"a", "b"}, 6, /*lr=*/0).equal(before));
}

TEST_P(ChangedOptimizer, RefusesAnotherShapeByName) {
  fit_pair(root, {"a", "b"}, 1);
  EXPECT_THAT(error_of<InputError>([&] { fit_pair(root, {"a", "b"}, 2, 0.01, /*size=*/2); }),
              HasSubstr("'a' is [1] in the file but [2] in the model"));
}

}  // namespace
}  // namespace fulmen::test
