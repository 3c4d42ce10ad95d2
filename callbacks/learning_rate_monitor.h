#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct LearningRateMonitorOptions {
  std::string logging_interval = "step";
  bool log_momentum = false;
  bool log_weight_decay = false;

  void describe(Schema& schema);
};

/// Logs each parameter group's learning rate under Lightning's names: "lr-AdamW", or
/// "lr-AdamW/pg1" and so on. The `lr` column, which every run has, is the first group's.
class LearningRateMonitor : public Callback {
 public:
  using Options = LearningRateMonitorOptions;
  explicit LearningRateMonitor(const Options& options = {});

  void on_fit_start(Context& context) override;
  void on_train_epoch_start(Context& context) override;
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;

 private:
  void log_settings(Context& context) const;
  void log_groups(Context& context, const std::string& optimizer,
                  const std::vector<GroupSettings>& groups) const;

  Options options_;
};

}  // namespace fulmen
