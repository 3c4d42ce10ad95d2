#include "support/regression.h"

namespace fulmen::test {
namespace {

using testing::Pair;

TEST(SeveralLoaders, AreNamedAsLightningNamesThem) {
  struct Logs : Probe {
    void test_step(const Batch& batch, int64_t /*index*/) override {
      log("g", batch["g"]);
      log("both", batch["g"], {.on_step = true, .on_epoch = true});
      log("pooled", batch["g"], {.add_dataloader_idx = false});
      log("loader", static_cast<double>(context().dataloader_idx()));
    }
    void on_test_epoch_end(Context& /*context*/) override { log("end", 7); }
  } module;
  struct Sets : DataModule {
    std::vector<DataLoader> test_dataloaders() override {
      return {gradients_of({1, 3}), gradients_of({8})};
    }
  } data;
  EXPECT_THAT(Trainer(quiet()).test(module, data),
              testing::IsSupersetOf({Pair("g/dataloader_idx_0", 2), Pair("g/dataloader_idx_1", 8),
                                     Pair("both_step/dataloader_idx_0", 3),
                                     Pair("both_epoch/dataloader_idx_0", 2), Pair("pooled", 4),
                                     Pair("loader/dataloader_idx_1", 1), Pair("end", 7)}));
}

TEST(SeveralLoaders, AreEachLimitedAndCanBeMonitored) {
  Probe probe;
  int batches = 0;
  probe.validate = [&](const Batch& batch) {
    ++batches;
    probe.log("val", batch["g"]);
  };
  TrainerOptions options =
      quiet({.max_epochs = 9, .limit_val_batches = 2, .num_sanity_val_steps = 1});
  options.callbacks = {
      made<EarlyStopping>({.monitor = "val/dataloader_idx_1", .patience = 1, .mode = "min"})};
  Trainer(options).fit(probe, gradients_of({1}),
                       std::vector{gradients_of({1, 2, 3}), gradients_of({4})});
  EXPECT_EQ(batches, 2 + 2 * 3);
}

// An epoch has as many batches as its number plus one.
struct Growing : DataModule {
  std::optional<DataLoader> train_dataloader() override {
    asked_for.push_back(loader_epoch());
    return DataLoader(regression_rows(0, 2 * loader_epoch() + 2),
                      {.batch_size = 2, .shuffle = true});
  }
  std::vector<int64_t> asked_for;
};

TEST(ReloadedLoaders, ComeEveryNthEpochAndResumeExactly) {
  const auto train = [](const TempDir& root, int64_t steps, Growing& data) {
    Regression module(0.2);
    Trainer(saving_in(root.path(), {.max_steps = steps, .reload_dataloaders_every_n_epochs = 2}))
        .fit(module, data, {.ckpt_path = "last"});
    return module.flat_weights();
  };
  Growing data;
  const at::Tensor whole = train(TempDir(), 1 + 1 + 3 + 3 + 5, data);
  EXPECT_THAT(data.asked_for, ElementsAre(0, 2, 4));
  const TempDir broken;
  for (const int64_t steps : {2, 3, 6, 8, 10}) train(broken, steps, data);
  EXPECT_TRUE(train(broken, 13, data).equal(whole));
}

}  // namespace
}  // namespace fulmen::test
