// Saved state comes back whole, and before anything uses it.
#include <fulmen/plugins/native_amp.h>
#include <torch/optim/sgd.h>

#include "support/data_files.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class SavedState : public testing::Test {
 protected:
  TrainerOptions saving(TrainerOptions options = {}) const {
    options = quiet(options);
    options.enable_checkpointing = true;
    options.default_root_dir = root.path();
    return options;
  }

  TempDir root;
  const RunOptions from_last = {.ckpt_path = "last"};
};

struct Shifted : DataModule {
  State state_dict() const override {
    State state;
    state.set_number("shift", shift);
    return state;
  }
  void load_state_dict(const State& state) override { shift = state.number("shift"); }
  std::optional<DataLoader> train_dataloader() override { return gradients_of({shift}); }
  std::optional<DataLoader> val_dataloader() override { return train_dataloader(); }
  std::optional<DataLoader> test_dataloader() override { return train_dataloader(); }
  std::optional<DataLoader> predict_dataloader() override { return train_dataloader(); }

  double shift = 0;
};

struct Echo : Probe {
  void validation_step(const Batch& batch, int64_t /*index*/) override { log("seen", batch["g"]); }
  void test_step(const Batch& batch, int64_t /*index*/) override { log("seen", batch["g"]); }
  Batch predict_step(const Batch& batch, int64_t /*index*/) override { return batch; }
};

TEST_F(SavedState, OfTheDataIsThereWhenItsLoadersAreBuilt) {
  Echo echo;
  Shifted first;
  first.shift = 7;
  const auto saver = made<ModelCheckpoint>({.save_weights_only = true});
  Trainer(saving({.callbacks = {saver}})).fit(echo, first);
  for (const fs::path& path : {last_of(root), saver->best_model_path().value_or("")}) {
    const RunOptions run = {.ckpt_path = path};
    std::array<Shifted, 3> data;
    EXPECT_EQ(Trainer(quiet()).predict(echo, data[0], run)[0]["g"].item<double>(), 7);
    EXPECT_EQ(Trainer(quiet()).validate(echo, data[1], run).at("seen"), 7);
    EXPECT_EQ(Trainer(quiet()).test(echo, data[2], run).at("seen"), 7);
  }
  Shifted resumed;
  Trainer(saving({.max_epochs = 2})).fit(echo, resumed, from_last);
  EXPECT_EQ(echo.moved(), 14);
}

TEST_F(SavedState, OfAnOptimizerThatDoesNotSaveItIsMissed) {
  struct Counting : torch::optim::Optimizer {
    explicit Counting(const std::vector<at::Tensor>& weights)
        : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1)) {}
    at::Tensor step(LossClosure /*closure*/) override {
      state_[param_groups_[0].params()[0].unsafeGetTensorImpl()] =
          std::make_unique<torch::optim::SGDParamState>();
      return {};
    }
  };
  struct Counted : Probe {
    Optimizers configure_optimizers() override { return std::make_unique<Counting>(parameters()); }
  } probe;
  const auto fit_until = [&](int64_t steps) {
    Trainer(saving({.max_steps = steps})).fit(probe, gradients_of({1, 1}), {}, from_last);
  };
  fit_until(1);
  EXPECT_THAT(error_of<InputError>([&] { fit_until(2); }),
              testing::HasSubstr("Counting had state for 1 parameter(s), but has no save()"));
}

TEST_F(SavedState, OfTheStepIsKeptThoughAPluginOverridesStateDict) {
  struct Forgetful : NativeAmp {
    Forgetful() : NativeAmp({.init_scale = 8, .growth_interval = 1}) {}
    State state_dict() const override {
      State state;
      state.set_integer("own", own);
      return state;
    }
    void load_state_dict(const State& state) override { own = state.integer("own"); }
    int64_t own = 0;
  };
  const auto fit_with = [&](const auto& plugin, int64_t steps) {
    Probe probe;
    Trainer(saving({.max_steps = steps, .plugins = {plugin}}))
        .fit(probe, gradients_of(std::vector(9, 1.0)), {}, from_last);
  };
  const auto first = std::make_shared<Forgetful>();
  first->own = 3;
  fit_with(first, 5);
  const auto second = std::make_shared<Forgetful>();
  fit_with(second, 5);
  EXPECT_EQ(second->loss_scale(), 256);
  EXPECT_EQ(second->own, 3);
}

struct Counter : Callback {
  void on_train_batch_start(Context& /*context*/, const Batch& /*batch*/,
                            int64_t /*index*/) override {
    ++count;
  }
  State state_dict() const override {
    State state;
    state.set_integer("count", count);
    return state;
  }
  void load_state_dict(const State& state) override { count = state.integer("count"); }
  int64_t count = 0;
};

TEST_F(SavedState, OfARenamedCallbackIsFoundByItsKeyOrDrawsAWarning) {
  struct Renamed : Counter {};
  struct WithOldKey : Counter {
    std::string state_key() const override { return "Counter"; }
  };
  const auto fit_with = [&](const std::shared_ptr<Counter>& counter, const RunOptions& run) {
    Probe probe;
    return stderr_of([&] {
      Trainer(saving({.callbacks = {counter}})).fit(probe, gradients_of({1, 1, 1, 1, 1}), {}, run);
    });
  };
  fit_with(std::make_shared<Counter>(), {});
  const auto keyed = std::make_shared<WithOldKey>();
  EXPECT_THAT(fit_with(keyed, {.ckpt_path = last_of(root)}), Not(HasSubstr("warning")));
  EXPECT_EQ(keyed->count, 5);
  EXPECT_THAT(fit_with(std::make_shared<Renamed>(), {.ckpt_path = last_of(root)}),
              AllOf(HasSubstr("warning: the checkpoint holds the state of a callback 'Counter'"),
                    HasSubstr("state_key")));
}

// A tensor of each kind that is more than a block of real numbers, with `value` in it.
struct Unusual : Probe {
  explicit Unusual(double value) {
    const at::Tensor diagonal = at::arange(2000).repeat({2, 1});
    register_buffer("coo", at::sparse_coo_tensor(diagonal, at::full({2000}, value), {2000, 2000}));
    register_buffer("csr", at::eye(3).mul(value).to_sparse_csr());
    register_buffer("complex", at::full({2}, c10::complex<double>(value, 1), at::kComplexDouble));
    register_buffer("expanded", at::full({1}, value).expand({3}));
    register_buffer("mask", at::full({2}, value != 0, at::kBool));
    table = register_parameter("table", at::eye(3).to_sparse());
    step = [this](const Batch& /*batch*/, int64_t /*index*/) {
      return w.sum().to(at::kFloat) + table.to_dense().sum();
    };
  }

  void expect_buffers_of(const Unusual& other) const {
    for (const auto& buffer : named_buffers()) {
      const at::Tensor theirs = other.named_buffers()[buffer.key()];
      EXPECT_EQ(buffer->layout(), theirs.layout()) << buffer.key();
      EXPECT_TRUE(buffer->to_dense().equal(theirs.to_dense().to(buffer->dtype()))) << buffer.key();
    }
  }

  at::Tensor table;
};

TEST_F(SavedState, HoldsAnyTensorThatTrainsAtItsOwnSize) {
  for (const char* precision : {"32-true", "16-mixed", "O2"}) {
    SCOPED_TRACE(precision);
    const auto fit_to = [&](int64_t epochs, Unusual& module, const RunOptions& run) {
      Trainer trainer(saving({.precision = precision,
                              .amp = {.init_scale = 8},
                              .max_epochs = epochs,
                              .gradient_clip_val = 100}));
      trainer.fit(module, gradients_of({1}), {}, run);
      return trainer.run_dir().value_or("") / "checkpoints/last.safetensors";
    };
    Unusual first(3);
    const fs::path path = fit_to(2, first, {});
    EXPECT_LT(fs::file_size(path), 70'000);
    Unusual second(0);
    fit_to(3, second, {.ckpt_path = path});
    second.expect_buffers_of(Unusual(3));
    EXPECT_TRUE(second.table.to_dense().equal(at::eye(3) * -2));
  }
}

// Written by one step of Unusual(3). Never write it again: it stands for the files that users hold.
TEST_F(SavedState, OfFormat2OpensWholeAndTrainsOn) {
  Unusual module(0);
  Trainer(quiet({.max_epochs = 2}))
      .fit(module, gradients_of({1}), {},
           {.ckpt_path = source_path("tests/checkpoints/format_2.safetensors")});
  module.expect_buffers_of(Unusual(3));
  EXPECT_TRUE(module.table.to_dense().equal(at::eye(3) * -1));
  EXPECT_EQ(module.moved(), 2);
}

TEST_F(SavedState, GivesItsSizeToABufferThatWaitsForTheFirstBatch) {
  struct Lazy : Probe {
    Loss training_step(const Batch& batch, int64_t index) override {
      if (mean.numel() == 0) mean.set_data(batch["g"].repeat(3));
      return Probe::training_step(batch, index);
    }
    at::Tensor mean = register_buffer("mean", at::empty({0}));
  };
  std::array<Lazy, 2> modules;
  Trainer(saving()).fit(modules[0], gradients_of({5}));
  Trainer(saving({.max_epochs = 2})).fit(modules[1], gradients_of({1}), {}, from_last);
  EXPECT_TRUE(modules[1].mean.equal(at::full({3}, 5.0)));
}

TEST_F(SavedState, LetsOnLoadCheckpointReshapeTheModuleFirst) {
  struct Growing : Probe {
    using Probe::Probe;
    void on_load_checkpoint(Context& /*context*/, State& checkpoint) override {
      w.set_data(at::zeros_like(checkpoint.tensor("model.w")));
    }
  };
  Growing large(4);
  Trainer(saving()).fit(large, gradients_of({1}));
  for (const char* precision : {"32-true", "O2"}) {
    Growing small(1);
    Trainer(quiet({.precision = precision, .amp = {.init_scale = 8}, .max_epochs = 2}))
        .fit(small, gradients_of({1}), {}, {.ckpt_path = last_of(root)});
    EXPECT_TRUE(small.w.equal(at::full({4}, -2.0))) << precision;
  }
}

}  // namespace
}  // namespace fulmen::test
