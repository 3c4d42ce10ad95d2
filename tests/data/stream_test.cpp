#include "support/ranks.h"
#include "support/regression.h"

namespace fulmen::test {
namespace {

// Gives g = 1, 2, ... up to `count`, in one tensor that it fills again each time.
struct Counting : BatchStream {
  explicit Counting(int64_t last) : count(last) {}

  std::optional<Batch> next() override {
    if (given >= count) return std::nullopt;
    return Batch{{"g", value.fill_(++given)}};
  }
  void reset(int64_t /*epoch*/) override { given = 0; }

  int64_t count;
  int64_t given = 0;
  at::Tensor value = at::empty({1});
};

// Never ends, and draws from the global generator.
struct Endless : BatchStream {
  std::optional<Batch> next() override {
    Batch batch = regression_rows(row, row + 3);
    row += 3;
    batch.set("x", batch["x"] + at::randn({3, 4}));
    return batch;
  }
  State state_dict() const override {
    State state;
    state.set_integer("row", row);
    return state;
  }
  void load_state_dict(const State& state) override { row = state.integer("row"); }

  int64_t row = 0;
};

struct OwnShare : Counting {
  using Counting::Counting;
  bool shard(int64_t rank, int64_t /*world_size*/) override {
    count -= 2 * rank;
    return true;
  }
};

DataLoader counting_to(int64_t last) { return DataLoader(std::make_shared<Counting>(last)); }

TEST(Stream, EndsItsShortWindowAndValidatesAtTheEndOfEachEpoch) {
  Probe probe;
  std::vector<double> validated_at;
  probe.validate = [&](const Batch& /*batch*/) { validated_at.push_back(probe.w.item<double>()); };
  Trainer(quiet({.max_epochs = 2, .accumulate_grad_batches = 2, .num_sanity_val_steps = 0}))
      .fit(probe, counting_to(5), counting_to(1));
  EXPECT_THAT(validated_at, ElementsAre(-(1.5 + 3.5 + 5), -20));
}

TEST(Stream, WithoutAnEndResumesFromItsOwnState) {
  const auto train = [](const TempDir& root, int64_t steps, int64_t epoch_length) {
    Regression module(0.2);
    TrainerOptions options =
        saving_in(root.path(), {.max_steps = steps, .accumulate_grad_batches = 2});
    if (epoch_length > 0) options.limit_train_batches = epoch_length;
    Trainer(options).fit(module, DataLoader(std::make_shared<Endless>()), {},
                         {.ckpt_path = "last"});
    return module.flat_weights();
  };
  for (const int64_t epoch_length : {0, 5}) {
    const TempDir broken;
    for (const int64_t steps : {2, 3, 7}) train(broken, steps, epoch_length);
    EXPECT_TRUE(train(broken, 9, epoch_length).equal(train(TempDir(), 9, epoch_length)));
  }
}

TEST(Stream, WithoutStateIsReadAgainUpToWhereItWas) {
  const TempDir root;
  Probe probe;
  Trainer(saving_in(root.path(), {.max_steps = 7})).fit(probe, counting_to(5));
  const std::string said = stderr_of([&] {
    Trainer(saving_in(root.path(), {.max_epochs = 2}))
        .fit(probe, counting_to(5), {}, {.ckpt_path = "last"});
  });
  EXPECT_EQ(probe.w.item<double>(), -30);
  EXPECT_THAT(said, HasSubstr("Counting has no state_dict"));
}

TEST(Stream, RefusesWhatNeedsASizeAndAnEpochWithoutBatches) {
  Probe probe;
  EXPECT_THAT(error_of([&] { fit(probe, counting_to(4), {.limit_train_batches = 0.5}); }),
              HasSubstr("'trainer.limit_train_batches' is a fraction, but Counting has no size"));
  EXPECT_THAT(error_of([&] {
                Trainer(quiet({.val_check_interval = BatchCount(0.5)}))
                    .fit(probe, counting_to(4), counting_to(1));
              }),
              HasSubstr("'trainer.val_check_interval' is a fraction"));
  struct Once : Counting {
    using Counting::Counting;
    void reset(int64_t /*epoch*/) override {}
  };
  EXPECT_THAT(
      error_of([&] { fit(probe, DataLoader(std::make_shared<Once>(2)), {.max_epochs = 2}); }),
      HasSubstr("has no batch for epoch 1. Override the stream's reset"));
}

using StreamOnRanks = OnRanks;

TEST_F(StreamOnRanks, IsDealtOutAndResumesOnOneRank) {
  Probe probe;
  if (is_rank_of(2)) {
    fit(probe, counting_to(5), {});
    EXPECT_EQ(probe.w.item<double>(), -(1.5 + 3.5 + 5));
    Probe other;
    Trainer(saving_in(folder(), {.max_steps = 1})).fit(other, counting_to(5));
    return;
  }
  Trainer(saving_in(folder(), {.max_epochs = 1}))
      .fit(probe, counting_to(5), {}, {.ckpt_path = "last"});
  EXPECT_EQ(probe.w.item<double>(), -(1.5 + 3 + 4 + 5));
}

TEST_F(StreamOnRanks, InUnevenShardsGoesOnUntilTheLongestEnds) {
  if (!is_rank_of(2)) return;
  Probe probe;
  for (const int64_t steps : {1, 3, 4}) {
    Trainer(saving_in(folder(), {.max_steps = steps}))
        .fit(probe, DataLoader(std::make_shared<OwnShare>(4)), {}, {.ckpt_path = "last"});
  }
  EXPECT_EQ(probe.w.item<double>(), -10);
}

TEST_F(StreamOnRanks, GivesEveryRankAllPredictionsInOrder) {
  if (!is_rank_of(2)) return;
  struct Echo : Probe {
    Batch predict_step(const Batch& batch, int64_t /*index*/) override { return batch; }
  } echo;
  std::vector<double> values;
  for (const Batch& batch : Trainer(quiet()).predict(echo, counting_to(3)))
    values.push_back(batch["g"].item<double>());
  EXPECT_THAT(values, ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace fulmen::test
