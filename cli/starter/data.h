#pragma once

#include <fulmen/fulmen.h>

// To train on files instead, name TensorData, TextData or IdxData in the config.
class Wave : public fulmen::DataModule {
 public:
  struct Options {
    fulmen::DataLoaderOptions loader = {.batch_size = 32, .shuffle = true};
    void describe(fulmen::Schema& schema) { loader.describe(schema); }
  };

  explicit Wave(const Options& options) : options_(options) {}

  std::optional<fulmen::DataLoader> train_dataloader() override {
    return fulmen::DataLoader(points(1024), options_.loader);
  }
  std::optional<fulmen::DataLoader> val_dataloader() override {
    return fulmen::DataLoader(points(100), {.batch_size = options_.loader.batch_size});
  }

 private:
  static fulmen::Batch points(int64_t count) {
    const torch::Tensor x = torch::linspace(-3, 3, count).unsqueeze(1);
    return {{"x", x}, {"y", x.sin()}};
  }

  Options options_;
};
