#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct DeviceStatsMonitorOptions {
  std::optional<bool> cpu_stats;

  void describe(Schema& schema);
};

/// Logs rank 0's `device_stats` around every `log_every_n_steps`th step or evaluated batch, under
/// Lightning's names: "DeviceStatsMonitor.on_train_batch_end/cpu_percent".
class DeviceStatsMonitor : public Callback {
 public:
  using Options = DeviceStatsMonitorOptions;
  explicit DeviceStatsMonitor(const Options& options = {});

  void on_fit_start(Context& context) override;
  void setup(Context& context, Stage stage) override;
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;
  void on_validation_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_validation_batch_end(Context& context, const Batch& batch, int64_t index) override;
  void on_test_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_test_batch_end(Context& context, const Batch& batch, int64_t index) override;

 private:
  void log(Context& context, const std::string& hook, int64_t step) const;
  void log_evaluation(Context& context, const std::string& hook, int64_t index) const;

  Options options_;
  int64_t step_ = 0;
};

}  // namespace fulmen
