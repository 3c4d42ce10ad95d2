#pragma once

#include <fulmen/optim/lr_scheduler.h>

namespace fulmen {

struct ReduceLROnPlateauOptions {
  std::string monitor = "val_loss";
  std::optional<std::string> mode;
  double factor = 0.1;
  int64_t patience = 10;
  double threshold = 1e-4;
  std::string threshold_mode = "rel";
  int64_t cooldown = 0;
  std::vector<double> min_lr = {0};
  double eps = 1e-8;

  void describe(Schema& schema);
};

/// PyTorch's: lowers the rate when a metric stops improving.
class ReduceLROnPlateau final : public detail::SchedulerWith<ReduceLROnPlateauOptions> {
 public:
  explicit ReduceLROnPlateau(const Options& given = {});

  double learning_rate(const SchedulePoint& point) const override;
  std::optional<std::string> monitor() const override { return options().monitor; }
  void observe(double metric) override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().patience + 3; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  bool improves(double metric) const;

  std::string mode_;
  std::optional<double> best_;
  int64_t checks_without_gain_ = 0;
  int64_t cooldown_left_ = 0;
  int64_t reductions_ = 0;
};

}  // namespace fulmen
