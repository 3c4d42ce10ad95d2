// A plugin of a program that knows nothing of fulmen.
#include <fulmen/fulmen.h>
#include <torch/nn/modules/linear.h>

namespace {

struct Regressor : fulmen::Module {
  fulmen::Loss training_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    return torch::mse_loss(net(torch::dropout(batch["x"], 0.5, true)), batch["y"]);
  }
  fulmen::Optimizers configure_optimizers() override {
    return std::make_unique<fulmen::AdamW>(parameters());
  }
  void on_train_end(fulmen::Context& context) override { context.log_histogram("w", net->weight); }
  torch::nn::Linear net = register_module("net", torch::nn::Linear(8, 1));
};

// fulmen warns of the histogram only if it can tell that this has no `log_histogram` of its own.
struct PlainLogger : fulmen::Logger {
  void log_metrics(const fulmen::Metrics& /*metrics*/, int64_t /*step*/) override {}
};

}  // namespace

extern "C" [[gnu::visibility("default")]] double train(const char* root) {
  fulmen::seed_everything(1);
  Regressor model;
  const auto x = torch::randn({64, 8});
  fulmen::Trainer({.precision = "16-mixed",
                   .max_epochs = 2,
                   .enable_checkpointing = false,
                   .enable_progress_bar = false,
                   .enable_model_summary = false,
                   .default_root_dir = root,
                   .loggers = {std::make_shared<PlainLogger>()}})
      .fit(model, fulmen::DataLoader({{"x", x}, {"y", x.sum(1, true)}}, {.batch_size = 4}));
  return model.net->weight.sum().item<double>();
}
