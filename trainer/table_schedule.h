#pragma once

#include <fulmen/optim/lr_scheduler.h>

namespace fulmen {

struct TableLROptions {
  std::filesystem::path path;

  void describe(Schema& schema);
};

/// Any schedule, as a safetensors file with a row for each count and a column for each group.
/// "factors" multiply the groups' rates. "momentum" is optional.
class TableLR final : public LrScheduler {
 public:
  using Options = TableLROptions;
  explicit TableLR(const Options& options);

  double learning_rate(const SchedulePoint& point) const override;
  std::optional<double> momentum(const SchedulePoint& point) const override;
  Interval default_interval() const override { return Interval::step; }

 private:
  double value_at(const at::Tensor& table, const SchedulePoint& point) const;

  at::Tensor factors_;
  at::Tensor momentum_;
};

}  // namespace fulmen
