#pragma once

#include <fulmen/callbacks/stopwatch.h>
#include <fulmen/trainer/callback.h>

#include <deque>

namespace fulmen {

struct ThroughputMonitorOptions {
  /// By default, `Batch::size`.
  std::function<int64_t(const Batch&)> batch_size_fn;
  /// By default, the number of tokens if "x" is a matrix of integers.
  std::function<int64_t(const Batch&)> length_fn;
  int64_t window_size = 100;
  std::string separator = "/";
  std::optional<double> flops_per_batch;
  std::optional<double> available_flops;

  void describe(Schema& schema);
};

/// Logs totals and rates under Lightning's names, such as "train/samples" and
/// "train/device/samples_per_sec". The rates leave out the time spent on validation.
class ThroughputMonitor : public Callback {
 public:
  using Options = ThroughputMonitorOptions;
  explicit ThroughputMonitor(const Options& options = {});

  void on_fit_start(Context& context) override;
  void setup(Context& /*context*/, Stage /*stage*/) override { training_ = {}; }
  void on_train_start(Context& /*context*/) override { training_.watch.start(); }
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;

  void on_validation_start(Context& /*context*/) override { begin_evaluation(); }
  void on_validation_batch_end(Context& context, const Batch& batch, int64_t index) override;
  void on_validation_end(Context& context) override { end_evaluation(context, "validate"); }
  void on_test_start(Context& /*context*/) override { begin_evaluation(); }
  void on_test_batch_end(Context& context, const Batch& batch, int64_t index) override;
  void on_test_end(Context& context) override { end_evaluation(context, "test"); }
  void on_predict_start(Context& /*context*/) override { begin_evaluation(); }
  void on_predict_batch_end(Context& context, const Batch& prediction, const Batch& batch,
                            int64_t index) override;
  void on_predict_end(Context& context) override { end_evaluation(context, "predict"); }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  struct Totals {
    double time = 0;
    double batches = 0;
    double samples = 0;
    double lengths = 0;
  };
  struct Meter {
    detail::Stopwatch watch;
    /// The totals after each of the latest batches.
    std::deque<Totals> window = std::deque<Totals>(1);
  };

  void count(Meter& meter, const Batch& batch) const;
  void begin_evaluation();
  void end_evaluation(Context& context, const std::string& stage);
  void log(Context& context, const Meter& meter, const std::string& stage, bool with_flops) const;

  Options options_;
  Meter training_;
  Meter evaluation_;
  int64_t step_ = 0;
};

}  // namespace fulmen
