#include <sstream>

#include "support/training.h"

namespace fulmen::test {
namespace {

using Calls = std::vector<std::string>;

template <class Base>
struct Recording : Base {
  Recording(Calls& all, std::string label) : calls(&all), prefix(std::move(label) + ".") {}
  void add(const char* hook) { calls->push_back(prefix + hook); }

  // clang-format off
  // NOLINTBEGIN(readability-named-parameter)
  void setup(Context&, Stage) override { add(__func__); }
  void teardown(Context&, Stage) override { add(__func__); }
  void on_exception(Context&, const std::exception&) override { add(__func__); }
  void on_fit_start(Context&) override { add(__func__); }
  void on_train_start(Context&) override { add(__func__); }
  void on_train_epoch_start(Context&) override { add(__func__); }
  void on_train_batch_start(Context&, const Batch&, int64_t) override { add(__func__); }
  void on_before_zero_grad(Context&) override { add(__func__); }
  void on_before_backward(Context&, const Loss&) override { add(__func__); }
  void on_after_backward(Context&) override { add(__func__); }
  void on_before_optimizer_step(Context&, Gradients&) override { add(__func__); }
  void on_after_optimizer_step(Context&, const StepOutcome&) override { add(__func__); }
  void on_train_batch_end(Context&, const Loss&, const Batch&, int64_t) override { add(__func__); }
  void on_train_epoch_end(Context&) override { add(__func__); }
  void on_train_end(Context&) override { add(__func__); }
  void on_fit_end(Context&) override { add(__func__); }
  void on_validation_start(Context&) override { add(__func__); }
  void on_validation_epoch_start(Context&) override { add(__func__); }
  void on_validation_batch_start(Context&, const Batch&, int64_t) override { add(__func__); }
  void on_validation_batch_end(Context&, const Batch&, int64_t) override { add(__func__); }
  void on_validation_epoch_end(Context&) override { add(__func__); }
  void on_validation_end(Context&) override { add(__func__); }
  void on_test_start(Context&) override { add(__func__); }
  void on_test_epoch_start(Context&) override { add(__func__); }
  void on_test_batch_start(Context&, const Batch&, int64_t) override { add(__func__); }
  void on_test_batch_end(Context&, const Batch&, int64_t) override { add(__func__); }
  void on_test_epoch_end(Context&) override { add(__func__); }
  void on_test_end(Context&) override { add(__func__); }
  void on_predict_start(Context&) override { add(__func__); }
  void on_predict_epoch_start(Context&) override { add(__func__); }
  void on_predict_batch_start(Context&, const Batch&, int64_t) override { add(__func__); }
  void on_predict_batch_end(Context&, const Batch&, const Batch&, int64_t) override { add(__func__); }
  void on_predict_epoch_end(Context&) override { add(__func__); }
  void on_predict_end(Context&) override { add(__func__); }
  // NOLINTEND(readability-named-parameter)
  // clang-format on

  Calls* calls;
  std::string prefix;
};

struct RecordingCallback : Recording<Callback> {
  using Recording::Recording;
  void on_sanity_check_start(Context& /*context*/) override { add(__func__); }
  void on_sanity_check_end(Context& /*context*/) override { add(__func__); }
};

struct RecordingModule : Recording<Probe> {
  using Recording::Recording;
  Loss training_step(const Batch& batch, int64_t index) override {
    add(__func__);
    return Probe::training_step(batch, index);
  }
  void validation_step(const Batch& /*batch*/, int64_t /*index*/) override { add(__func__); }
  void test_step(const Batch& /*batch*/, int64_t /*index*/) override { add(__func__); }
  Batch predict_step(const Batch& batch, int64_t /*index*/) override {
    add(__func__);
    return batch;
  }
  Optimizers configure_optimizers() override {
    add(__func__);
    return Probe::configure_optimizers();
  }
  void configure_gradient_clipping(Context& /*context*/, Gradients& /*gradients*/) override {
    add(__func__);
  }
};

// Lightning's sequence, with fulmen's own hook after each step.
Calls expected_calls() {
  std::istringstream lines(read_text(source_path("tests/reference/hook_order.txt")));
  std::string line;
  std::getline(lines, line);
  Calls calls;
  while (std::getline(lines, line)) {
    calls.push_back(line);
    if (line == "module.configure_gradient_clipping") {
      calls.insert(calls.end(),
                   {"callback.on_after_optimizer_step", "module.on_after_optimizer_step"});
    }
  }
  return calls;
}

TEST(Hooks, AreCalledInLightningsOrder) {
  for (const std::string& precision : precisions()) {
    Calls calls;
    Trainer trainer(quiet({.precision = precision,
                           .amp = {.loss_scale = "8"},
                           .max_epochs = 2,
                           .accumulate_grad_batches = 2,
                           .limit_train_batches = 3,
                           .limit_val_batches = 1,
                           .limit_test_batches = 1,
                           .limit_predict_batches = 1,
                           .num_sanity_val_steps = 1,
                           .callbacks = {std::make_shared<RecordingCallback>(calls, "callback")}}));
    RecordingModule module(calls, "module");
    const DataLoader loader = gradients_of({0.25, 0.25, 0.25, 0.25});
    calls.emplace_back("# fit");
    trainer.fit(module, loader, loader);
    calls.emplace_back("# validate");
    trainer.validate(module, loader);
    calls.emplace_back("# test");
    trainer.test(module, loader);
    calls.emplace_back("# predict");
    trainer.predict(module, loader);
    EXPECT_EQ(calls, expected_calls()) << precision;
  }
}

TEST(Hooks, HearOfAFailureAndAreTornDown) {
  Calls calls;
  RecordingModule module(calls, "module");
  module.step = [](const Batch& /*batch*/, int64_t /*index*/) -> Loss {
    throw std::logic_error("mine");
  };
  const std::string report = stderr_of([&] {
    EXPECT_EQ(error_of<std::logic_error>([&] {
                fit(module, gradients_of({1}),
                    {.callbacks = {std::make_shared<RecordingCallback>(calls, "callback")}});
              }),
              "mine");
  });
  EXPECT_THAT(report, HasSubstr("RecordingModule::training_step failed at step 0"));
  EXPECT_THAT(Calls(calls.end() - 4, calls.end()),
              ElementsAre("callback.on_exception", "module.on_exception", "callback.teardown",
                          "module.teardown"));
}

}  // namespace
}  // namespace fulmen::test
