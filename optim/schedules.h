#pragma once

#include <fulmen/optim/lr_scheduler.h>

#include <algorithm>

// PyTorch's schedules of the same names that move in one direction.
namespace fulmen {

struct StepLROptions {
  int64_t step_size = 0;
  double gamma = 0.1;

  void describe(Schema& schema);
};

/// Multiplies the rate by `gamma` every `step_size` advances.
struct StepLR final : detail::SchedulerWith<StepLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().step_size + 1; }
};

struct MultiStepLROptions {
  std::vector<int64_t> milestones;
  double gamma = 0.1;

  void describe(Schema& schema);
};

/// Multiplies the rate by `gamma` at each milestone.
struct MultiStepLR final : detail::SchedulerWith<MultiStepLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override {
    return std::ranges::min(options().milestones) + 1;
  }
};

struct ExponentialLROptions {
  double gamma = 0;

  void describe(Schema& schema);
};

/// Multiplies the rate by `gamma` at each advance.
struct ExponentialLR final : detail::SchedulerWith<ExponentialLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval interval) const override;
};

struct LinearLROptions {
  double start_factor = 1.0 / 3;
  double end_factor = 1;
  int64_t total_iters = 5;

  void describe(Schema& schema);
};

/// Moves a factor on the rate in a straight line.
struct LinearLR final : detail::SchedulerWith<LinearLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().total_iters / 2; }
};

struct ConstantLROptions {
  double factor = 1.0 / 3;
  int64_t total_iters = 5;

  void describe(Schema& schema);
};

/// Holds the rate at a fraction of itself at first.
struct ConstantLR final : detail::SchedulerWith<ConstantLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().total_iters + 1; }
};

struct PolynomialLROptions {
  int64_t total_iters = 5;
  double power = 1;

  void describe(Schema& schema);
};

/// Takes the rate to 0 along a polynomial.
struct PolynomialLR final : detail::SchedulerWith<PolynomialLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().total_iters / 2; }
};

}  // namespace fulmen
