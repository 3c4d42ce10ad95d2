#pragma once

#include <fulmen/optim/lr_scheduler.h>

#include <algorithm>

// Schedules that both rise and fall.
namespace fulmen {

struct CosineAnnealingLROptions {
  int64_t T_max = 0;
  double eta_min = 0;

  void describe(Schema& schema);
};

/// PyTorch's: half a cosine down to `eta_min`, then up again.
struct CosineAnnealingLR final : detail::SchedulerWith<CosineAnnealingLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().T_max / 2; }
};

struct CosineAnnealingWarmRestartsOptions {
  int64_t T_0 = 0;
  int64_t T_mult = 1;
  double eta_min = 0;

  void describe(Schema& schema);
};

/// PyTorch's: half a cosine down to `eta_min`, then a jump back up.
struct CosineAnnealingWarmRestarts final
    : detail::SchedulerWith<CosineAnnealingWarmRestartsOptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  int64_t shortest_run(Interval /*interval*/) const override { return options().T_0 / 2; }
};

struct WarmupCosineLROptions {
  int64_t warmup_steps = 0;
  std::optional<int64_t> total_steps;
  double eta_min = 0;

  void describe(Schema& schema);
};

/// A linear rise, then half a cosine down to `eta_min`, where the rate stays.
struct WarmupCosineLR final : detail::SchedulerWith<WarmupCosineLROptions> {
  using SchedulerWith::SchedulerWith;
  double learning_rate(const SchedulePoint& point) const override;
  Interval default_interval() const override { return Interval::step; }
  std::optional<int64_t> length() const override { return options().total_steps; }
  int64_t shortest_run(Interval /*interval*/) const override {
    return std::max(
        {options().warmup_steps + 1, options().total_steps.value_or(0) / 2, int64_t{2}});
  }
};

struct OneCycleLROptions {
  std::vector<double> max_lr;
  std::optional<int64_t> total_steps;
  std::optional<int64_t> epochs;
  std::optional<int64_t> steps_per_epoch;
  double pct_start = 0.3;
  std::string anneal_strategy = "cos";
  bool cycle_momentum = true;
  std::vector<double> base_momentum = {0.85};
  std::vector<double> max_momentum = {0.95};
  double div_factor = 25;
  double final_div_factor = 1e4;
  bool three_phase = false;

  void describe(Schema& schema);
};

/// PyTorch's one-cycle policy. Past its end it holds its last values, where PyTorch throws.
struct OneCycleLR final : detail::SchedulerWith<OneCycleLROptions> {
  explicit OneCycleLR(const Options& given = {});
  Interval default_interval() const override { return Interval::step; }
  std::optional<int64_t> length() const override;
  int64_t shortest_run(Interval interval) const override;
  double learning_rate(const SchedulePoint& point) const override;
  std::optional<double> momentum(const SchedulePoint& point) const override;
};

struct CyclicLROptions {
  std::vector<double> base_lr;
  std::vector<double> max_lr;
  int64_t step_size_up = 2000;
  std::optional<int64_t> step_size_down;
  std::string mode = "triangular";
  double gamma = 1;
  bool cycle_momentum = true;
  std::vector<double> base_momentum = {0.8};
  std::vector<double> max_momentum = {0.9};

  void describe(Schema& schema);
};

/// PyTorch's: straight lines from `base_lr` up to `max_lr` and back, again and again.
struct CyclicLR final : detail::SchedulerWith<CyclicLROptions> {
  using SchedulerWith::SchedulerWith;
  Interval default_interval() const override { return Interval::step; }
  int64_t shortest_run(Interval /*interval*/) const override { return options().step_size_up / 2; }
  double learning_rate(const SchedulePoint& point) const override;
  std::optional<double> momentum(const SchedulePoint& point) const override;

 private:
  /// From 0 at the start of a cycle, to 1 at the first one's peak.
  double height(int64_t count) const;
};

}  // namespace fulmen
