// A module and a data module of your own, chosen in YAML like the built-in ones:
//   own_module fit --config examples/own_module.yaml
#include <fulmen/fulmen.h>
#include <torch/nn/modules/linear.h>

namespace {

// Points on two interleaved spirals.
class Spirals : public fulmen::DataModule {
 public:
  struct Options {
    int64_t points = 1024;
    fulmen::DataLoaderOptions loader = {.batch_size = 64, .shuffle = true};

    void describe(fulmen::Schema& schema) {
      schema.field("points", points, "Points to train on").min(2);
      loader.describe(schema);
    }
  };

  explicit Spirals(const Options& options)
      : options_(options), train_(draw(options.points)), val_(draw(256)) {}

  std::optional<fulmen::DataLoader> train_dataloader() override {
    return fulmen::DataLoader(train_, options_.loader);
  }
  std::optional<fulmen::DataLoader> val_dataloader() override {
    return fulmen::DataLoader(val_, {.batch_size = options_.loader.batch_size});
  }

 private:
  static fulmen::Batch draw(int64_t count) {
    const auto label = torch::randint(2, {count}, torch::kLong);
    const auto radius = 0.2 + torch::rand({count});
    const auto angle = 6 * radius + 3.1416 * label;
    return {{"x", torch::stack({radius * angle.cos(), radius * angle.sin()}, 1)}, {"y", label}};
  }

  Options options_;
  fulmen::Batch train_;
  fulmen::Batch val_;
};

class Classifier : public fulmen::Module {
 public:
  struct Options {
    int64_t width = 32;
    void describe(fulmen::Schema& schema) { schema.field("width", width, "Hidden units").min(1); }
  };

  explicit Classifier(const Options& options)
      : hidden_(register_module("hidden", torch::nn::Linear(2, options.width))),
        output_(register_module("output", torch::nn::Linear(options.width, 2))) {}

  fulmen::Loss training_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    const auto loss = torch::cross_entropy_loss(logits(batch), batch["y"]);
    log("train_loss", loss);
    return {loss, batch.size()};
  }

  void validation_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    const auto correct = logits(batch).argmax(1).eq(batch["y"]);
    log("val_acc", correct.to(torch::kFloat).mean(), {.prog_bar = true});
  }

  // Used unless the config has an `optimizer` section.
  fulmen::Optimizers configure_optimizers() override {
    return {
        std::make_unique<fulmen::AdamW>(parameters(), fulmen::AdamWOptions{.lr = 0.05}),
        std::make_shared<fulmen::WarmupCosineLR>(fulmen::WarmupCosineLROptions{.warmup_steps = 20}),
        fulmen::Interval::step};
  }

 private:
  torch::Tensor logits(const fulmen::Batch& batch) {
    return output_->forward(hidden_->forward(batch["x"]).relu());
  }

  torch::nn::Linear hidden_;
  torch::nn::Linear output_;
};

}  // namespace

int main(int argc, char** argv) {
  return fulmen::App()
      .add<Classifier>("Classifier", "One hidden layer")
      .add<Spirals>("Spirals", "Two interleaved spirals")
      .run(argc, argv);
}
