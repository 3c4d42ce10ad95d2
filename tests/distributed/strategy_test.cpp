#include <fulmen/callbacks/adaptive_clipping.h>
#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/distributed/ddp_strategy.h>
#include <fulmen/optim/muon.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/lbfgs.h>

#include "support/data_files.h"
#include "support/ranks.h"
#include "support/regression.h"

namespace fulmen::test {
namespace {

DataLoader rows_in_batches_of(int64_t size) {
  return DataLoader(regression_rows(0, 47), {.batch_size = size});
}

class Zero : public OnRanks {
 protected:
  using Change = std::function<void(Regression&, TrainerOptions&)>;

  // The last checkpoint, and the module's weights afterwards.
  State fit_by(const std::string& strategy, const std::string& precision, const Change& change) {
    Regression module(0.1);
    TrainerOptions options =
        saving_in(folder() / std::to_string(runs_++), {.precision = precision,
                                                       .max_epochs = 2,
                                                       .accumulate_grad_batches = 2,
                                                       .gradient_clip_val = 0.5});
    options.strategy.name = strategy;
    change(module, options);
    Trainer trainer(options);
    trainer.fit(module, rows_in_batches_of(4));
    State state = read_safetensors(trainer.run_dir().value() / "checkpoints/last.safetensors");
    state.set_tensor("afterwards", module.flat_weights());
    return state;
  }

  void expect_the_bits_of_ddp(const std::string& precision, const Change& change) {
    const State ddp = fit_by("ddp", precision, change);
    EXPECT_GT(ddp.integer("precision.0.applied_steps"), 1) << precision;
    EXPECT_THAT(differences(ddp, fit_by("zero", precision, change)), IsEmpty()) << precision;
  }

 private:
  int runs_ = 0;
};

void lower_scale(Regression& /*module*/, TrainerOptions& options) {
  if (options.precision == "O2" || options.precision == "16-mixed") options.amp.init_scale = 32768;
}

TEST_F(Zero, GivesTheCheckpointOfDdpInEveryPrecision) {
  if (!is_rank_of(2)) return;
  for (const std::string& precision : precisions()) expect_the_bits_of_ddp(precision, lower_scale);
}

TEST_F(Zero, ShowsCallbacksWholeMastersOnThreeRanks) {
  if (!is_rank_of(3)) return;
  expect_the_bits_of_ddp("O2", [](Regression& /*module*/, TrainerOptions& options) {
    options.amp.init_scale = 256;
    options.callbacks = {std::make_shared<UnitwiseClip>(),
                         made<EMAWeightAveraging>({.decay = 0.5})};
  });
}

TEST_F(Zero, TakesOtherOptimizers) {
  if (!is_rank_of(2)) return;
  for (const char* precision : {"32-true", "O2"}) {
    expect_the_bits_of_ddp(precision, [](Regression& module, TrainerOptions& options) {
      if (options.precision == "O2") options.amp.init_scale = 256;
      module.optimizers = [&module] {
        return Optimizers()
            .add({std::make_unique<Muon>(module.first->parameters())})
            .add({std::make_unique<torch::optim::Adagrad>(
                std::vector{module.second->weight, module.second->bias, module.gain})});
      };
    });
  }
  const std::string said = stderr_of([&] {
    expect_the_bits_of_ddp("32-true", [](Regression& module, TrainerOptions& /*options*/) {
      module.optimizers = [&module]() -> Optimizers {
        return std::make_unique<torch::optim::LBFGS>(module.parameters(),
                                                     torch::optim::LBFGSOptions(0.1).max_iter(2));
      };
    });
  });
  if (rank() == 0) {
    EXPECT_THAT(said, HasSubstr("every rank keeps the whole state of LBFGS"));
  }
}

TEST_F(Zero, LeavesEachRankAboutHalfOfTheState) {
  if (!is_rank_of(2)) return;
  struct Wide : Probe {
    Wide() : Probe(1000) {}
    Optimizers configure_optimizers() override {
      auto made = std::make_unique<AdamW>(parameters());
      optimizer = made.get();
      return made;
    }
    void on_train_end(Context& /*context*/) override {
      held = optimizer->state_of(w).tensor("exp_avg").numel();
    }
    PerParameterState* optimizer = nullptr;
    int64_t held = 0;
  } module;
  fit(module, gradients_of({1, 2}), {.strategy = {.name = "zero"}});
  EXPECT_EQ(module.held, 500);
  EXPECT_TRUE(module.w.lt(0).all().item<bool>());
}

TEST_F(Zero, ResumesOnAnyNumberOfRanksUnderEitherStrategy) {
  const auto train = [&](const std::string& strategy, int64_t ranks, int64_t steps,
                         const std::string& root, bool resumes) {
    Regression module;
    TrainerOptions options = saving_in(folder() / root, {.max_steps = steps});
    options.strategy.name = strategy;
    RunOptions run;
    if (resumes) run.ckpt_path = folder() / "start/version_0/checkpoints/last.safetensors";
    Trainer(options).fit(module, rows_in_batches_of(6 / ranks), {}, run);
    return module.flat_weights();
  };
  const auto expect_to_resume = [&](int64_t ranks) {
    const std::string tag = std::to_string(ranks);
    const at::Tensor whole = train("ddp", ranks, 11, "whole" + tag, false);
    for (const std::string strategy : {"ddp", "zero"})
      EXPECT_TRUE(train(strategy, ranks, 11, strategy + tag, true).allclose(whole, 0, 1e-5)) << tag;
  };
  if (is_rank_of(2)) {
    train("zero", 2, 5, "start", false);
    expect_to_resume(2);
  } else if (is_rank_of(3)) {
    expect_to_resume(3);
  } else if (!is_rank()) {
    expect_to_resume(1);
  }
}

// All that a strategy of one's own has to do.
struct PlainSum : Strategy {
  void reduce_gradients(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                        GradientWeight& weight) override {
    const double factor = weight.factor();
    for (const at::Tensor& parameter : parameters) {
      if (!parameter.grad().defined()) parameter.mutable_grad() = at::zeros_like(parameter);
      group.all_reduce(parameter.grad().mul_(factor)).wait();
    }
  }
};

using OwnStrategy = OnRanks;

TEST_F(OwnStrategy, WeighsTheRanksBatches) {
  if (!is_rank_of(2)) return;
  Probe probe;
  // Rank 1 has no share of the last batch.
  fit(probe, gradients_of({1, 3, 8}), {.strategy = {.custom = std::make_shared<PlainSum>()}});
  EXPECT_EQ(probe.w.item<double>(), -10);
}

TEST_F(OwnStrategy, IsNamedWhenItLeavesTheRanksApart) {
  struct Lazy : Strategy {
    void reduce_gradients(ProcessGroup& /*group*/, const std::vector<at::Tensor>& /*parameters*/,
                          GradientWeight& /*weight*/) override {}
  };
  struct Gappy : DDPStrategy {
    std::vector<std::vector<Shard>> shard(const ProcessGroup& /*group*/,
                                          const std::vector<at::Tensor>& /*parameters*/,
                                          const std::vector<bool>& /*may_split*/) override {
      return {{{0, 0, 1}, {1, 2, 4}}};
    }
  };
  const auto error_with = [](std::shared_ptr<Strategy> strategy) {
    Probe probe(4);
    return error_of(
        [&] { fit(probe, gradients_of({1, 3}), {.strategy = {.custom = std::move(strategy)}}); });
  };
  if (is_rank_of(2)) {
    EXPECT_THAT(error_with(std::make_shared<Lazy>()),
                HasSubstr("Lazy::reduce_gradients has left rank 1 with other gradients"));
  } else if (is_rank_of(2)) {
    EXPECT_THAT(error_with(std::make_shared<Gappy>()),
                HasSubstr("Gappy::shard does not give each of the 4 rows of 'w' to one rank"));
  }
}

TEST_F(OwnStrategy, MaySumScaledGradientsButNotClipThem) {
  struct Clipping : DDPStrategy {
    void reduce_gradients(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                          GradientWeight& weight) override {
      DDPStrategy::reduce_gradients(group, parameters, weight);
      torch::nn::utils::clip_grad_norm_(parameters, 100);
    }
  };
  if (!is_rank_of(2)) return;
  Probe probe;
  const auto fit_by = [&](std::shared_ptr<Strategy> strategy) {
    fit(probe, gradients_of({1, -1, kNan, 1, 1, 3, 8}),
        {.precision = "16-mixed", .strategy = {.custom = std::move(strategy)}});
  };
  fit_by(std::make_shared<PlainSum>());
  EXPECT_EQ(probe.w.item<double>(), -10);
  EXPECT_THAT(error_of([&] { fit_by(std::make_shared<Clipping>()); }),
              HasSubstr("Clipping::reduce_gradients has left something other than"));
}

TEST_F(OwnStrategy, IsChosenInYaml) {
  static int reductions = 0;
  struct Counted : PlainSum {
    void reduce_gradients(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                          GradientWeight& weight) override {
      ++reductions;
      PlainSum::reduce_gradients(group, parameters, weight);
    }
  };
  if (!is_rank_of(2)) return;
  const App app = App().add<Counted>("Counted");
  ASSERT_TRUE(succeeded(run({"fit", "--config", mlp_config(), "--trainer.default_root_dir",
                             folder(), "--trainer.strategy=Counted", "--trainer.max_steps=3"},
                            app)));
  EXPECT_EQ(reductions, 3);
  EXPECT_THAT(read_text(folder() / "version_0/config.yaml"), HasSubstr("class_path: Counted"));
}

}  // namespace
}  // namespace fulmen::test
