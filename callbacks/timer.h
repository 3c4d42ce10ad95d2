#pragma once

#include <fulmen/callbacks/stopwatch.h>
#include <fulmen/trainer/callback.h>

namespace fulmen {

struct TimerOptions {
  std::optional<Duration> duration;
  std::string interval = "step";
  bool verbose = true;

  void describe(Schema& schema);
};

/// Times the loops, and stops the fit after `duration`. A resumed run counts the earlier ones'
/// time.
class Timer : public Callback {
 public:
  using Options = TimerOptions;
  explicit Timer(const Options& options = {});

  /// Of training, its validations included; or of the latest validation, test or prediction.
  Duration time_elapsed(Stage stage = Stage::fit) const { return watch(stage).elapsed(); }
  std::optional<Duration> time_remaining() const;

  void setup(Context& context, Stage stage) override;
  void teardown(Context& context, Stage stage) override;
  void on_fit_start(Context& context) override { stop_if_late(context); }
  void on_train_start(Context& /*context*/) override { watch(Stage::fit).start(); }
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;
  void on_train_epoch_end(Context& context) override { stop_if_late(context); }
  void on_train_end(Context& /*context*/) override { watch(Stage::fit).stop(); }
  void on_validation_start(Context& /*context*/) override { restart(Stage::validate); }
  void on_validation_end(Context& /*context*/) override { watch(Stage::validate).stop(); }
  void on_test_start(Context& /*context*/) override { restart(Stage::test); }
  void on_predict_start(Context& /*context*/) override { restart(Stage::predict); }

  State state_dict() const override { return watch(Stage::fit).state_dict(); }
  void load_state_dict(const State& state) override { watch(Stage::fit).load_state_dict(state); }

 private:
  detail::Stopwatch& watch(Stage stage) { return watches_.at(static_cast<size_t>(stage)); }
  const detail::Stopwatch& watch(Stage stage) const {
    return watches_.at(static_cast<size_t>(stage));
  }
  void restart(Stage stage);
  void stop_if_late(Context& context);

  Options options_;
  std::array<detail::Stopwatch, 4> watches_;
  bool has_asked_to_stop_ = false;
};

}  // namespace fulmen
