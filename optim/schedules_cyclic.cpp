#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/schedules_cyclic.h>

#include <cmath>
#include <numbers>

namespace fulmen {
namespace {

double ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

double along_cosine(double from, double to, double progress) {
  return to + (from - to) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

int64_t length_of(std::optional<int64_t> total_steps, const SchedulePoint& point) {
  if (total_steps) return *total_steps;
  if (point.planned_count) return *point.planned_count;
  throw OptionError("lr_scheduler.total_steps",
                    "is needed when the run has no planned end. Set it, or trainer.max_steps.");
}

std::optional<int64_t> given_length(const OneCycleLROptions& options) {
  if (options.total_steps || (!options.epochs && !options.steps_per_epoch))
    return options.total_steps;
  if (options.epochs && options.steps_per_epoch) return *options.epochs * *options.steps_per_epoch;
  throw OptionError(options.epochs ? "lr_scheduler.epochs" : "lr_scheduler.steps_per_epoch",
                    "is half of a pair. Set both epochs and steps_per_epoch, or neither.");
}

// The value of something that starts at `first`, peaks at `peak` and ends at `last`.
double along_cycle(const OneCycleLROptions& options, const SchedulePoint& point, double first,
                   double peak, double last) {
  const auto total = static_cast<double>(length_of(given_length(options), point));
  struct Corner {
    double at;
    double value;
  };
  const double rise = options.pct_start * total - 1;
  std::vector<Corner> corners = {{0, first}, {rise, peak}, {total - 1, last}};
  if (options.three_phase) corners.insert(corners.begin() + 2, {2 * rise, first});

  const double now = std::min(static_cast<double>(point.count), total - 1);
  size_t next = 1;
  while (next + 1 < corners.size() && now > corners[next].at) ++next;
  const Corner& from = corners[next - 1];
  const Corner& to = corners[next];
  const double progress = to.at == from.at ? 1 : (now - from.at) / (to.at - from.at);
  return options.anneal_strategy == "cos" ? along_cosine(from.value, to.value, progress)
                                          : std::lerp(from.value, to.value, progress);
}

}  // namespace

void CosineAnnealingLROptions::describe(Schema& schema) {
  schema.field("T_max", T_max, "Epochs or steps down to eta_min").required().min(1);
  schema.field("eta_min", eta_min, "The lowest rate").min(0);
  detail::describe_common_schedule_options(schema);
}

double CosineAnnealingLR::learning_rate(const SchedulePoint& point) const {
  return along_cosine(point.base_lr, options().eta_min, ratio(point.count, options().T_max));
}

void CosineAnnealingWarmRestartsOptions::describe(Schema& schema) {
  schema.field("T_0", T_0, "Epochs or steps until the first restart").required().min(1);
  schema.field("T_mult", T_mult, "Each period is this many times the last").min(1);
  schema.field("eta_min", eta_min, "The lowest rate").min(0);
  detail::describe_common_schedule_options(schema);
}

double CosineAnnealingWarmRestarts::learning_rate(const SchedulePoint& point) const {
  int64_t period = options().T_0;
  int64_t position = options().T_mult == 1 ? point.count % period : point.count;
  for (; position >= period; period *= options().T_mult) position -= period;
  return along_cosine(point.base_lr, options().eta_min, ratio(position, period));
}

void WarmupCosineLROptions::describe(Schema& schema) {
  schema.field("warmup_steps", warmup_steps, "Steps of the linear rise").min(0);
  schema
      .field("total_steps", total_steps, "Where the rate reaches eta_min; by default the run's end")
      .min(1);
  schema.field("eta_min", eta_min, "The last rate").min(0);
}

double WarmupCosineLR::learning_rate(const SchedulePoint& point) const {
  const int64_t warmup = options().warmup_steps;
  const int64_t total = length_of(options().total_steps, point);
  if (options().total_steps && total <= warmup) {
    throw OptionError("lr_scheduler.total_steps",
                      "includes the warm-up, so must exceed warmup_steps.");
  }
  if (point.count < warmup) return point.base_lr * ratio(point.count + 1, warmup + 1);
  if (point.count >= total) return options().eta_min;
  return along_cosine(point.base_lr, options().eta_min,
                      ratio(point.count - warmup, total - warmup));
}

void OneCycleLROptions::describe(Schema& schema) {
  schema.field("max_lr", max_lr, "The peak rate: one, or one for each group").required().min(0);
  schema.field("total_steps", total_steps, "The cycle's length; by default the run's").min(1);
  schema.field("epochs", epochs, "With steps_per_epoch, in place of total_steps").min(1);
  schema.field("steps_per_epoch", steps_per_epoch, "With epochs, in place of total_steps").min(1);
  schema.field("pct_start", pct_start, "Share of the cycle in which the rate rises").min(0).max(1);
  schema.field("anneal_strategy", anneal_strategy, "The shape of each phase")
      .one_of({"cos", "linear"});
  schema.field("cycle_momentum", cycle_momentum, "Move momentum against the rate");
  schema.field("base_momentum", base_momentum, "Momentum at the peak").min(0).below(1);
  schema.field("max_momentum", max_momentum, "Momentum at both ends").min(0).below(1);
  schema.field("div_factor", div_factor, "The first rate is max_lr over this").above(0);
  schema.field("final_div_factor", final_div_factor, "The last rate is the first over this")
      .above(0);
  schema.field("three_phase", three_phase, "Return to the first rate before the last descent");
  detail::describe_common_schedule_options(schema);
}

OneCycleLR::OneCycleLR(const Options& given) : SchedulerWith(given) {
  detail::warn_if_unused(given.total_steps && (given.epochs || given.steps_per_epoch),
                         "OneCycleLR's pair of epochs and steps_per_epoch", "beside total_steps");
}

std::optional<int64_t> OneCycleLR::length() const { return given_length(options()); }

int64_t OneCycleLR::shortest_run(Interval interval) const {
  // The cycle is meant to go by steps. A few epochs would spend most of the run at its far ends.
  constexpr int64_t kFewestEpochs = 30;
  if (const auto total = length()) return *total / 2;
  return interval == Interval::epoch ? kFewestEpochs : 2;
}

double OneCycleLR::learning_rate(const SchedulePoint& point) const {
  const double peak = detail::value_for_group(options().max_lr, point, "max_lr");
  const double first = peak / options().div_factor;
  return along_cycle(options(), point, first, peak, first / options().final_div_factor);
}

std::optional<double> OneCycleLR::momentum(const SchedulePoint& point) const {
  if (!options().cycle_momentum) return std::nullopt;
  const double high = detail::value_for_group(options().max_momentum, point, "max_momentum");
  const double low = detail::value_for_group(options().base_momentum, point, "base_momentum");
  return along_cycle(options(), point, high, low, high);
}

void CyclicLROptions::describe(Schema& schema) {
  schema.field("base_lr", base_lr, "The lowest rate: one, or one for each group").required().min(0);
  schema.field("max_lr", max_lr, "The first peak: one, or one for each group").required().min(0);
  schema.field("step_size_up", step_size_up, "Steps in which the rate rises").min(1);
  schema.field("step_size_down", step_size_down, "Steps in which it falls; by default as many")
      .min(0);
  schema.field("mode", mode, "The peaks stay, halve in each cycle, or shrink by gamma in each step")
      .one_of({"triangular", "triangular2", "exp_range"});
  schema.field("gamma", gamma, "The factor of exp_range").min(0);
  schema.field("cycle_momentum", cycle_momentum, "Move momentum against the rate");
  schema.field("base_momentum", base_momentum, "Momentum at the first peak").min(0).below(1);
  schema.field("max_momentum", max_momentum, "Momentum at base_lr").min(0).below(1);
  schema.unsupported("scale_fn", {}, "Use mode, or TableLR.");
  schema.without_effect("scale_mode");
  detail::describe_common_schedule_options(schema);
}

double CyclicLR::height(int64_t count) const {
  const auto up = static_cast<double>(options().step_size_up);
  const auto down = static_cast<double>(options().step_size_down.value_or(options().step_size_up));
  const auto steps = static_cast<double>(count);
  const double position = std::fmod(steps, up + down);
  const double share = position <= up ? position / up : (up + down - position) / down;
  if (options().mode == "exp_range") return share * std::pow(options().gamma, steps);
  return options().mode == "triangular2" ? share * std::exp2(-std::floor(steps / (up + down)))
                                         : share;
}

double CyclicLR::learning_rate(const SchedulePoint& point) const {
  return std::lerp(detail::value_for_group(options().base_lr, point, "base_lr"),
                   detail::value_for_group(options().max_lr, point, "max_lr"), height(point.count));
}

std::optional<double> CyclicLR::momentum(const SchedulePoint& point) const {
  if (!options().cycle_momentum) return std::nullopt;
  return std::lerp(detail::value_for_group(options().max_momentum, point, "max_momentum"),
                   detail::value_for_group(options().base_momentum, point, "base_momentum"),
                   height(point.count));
}

}  // namespace fulmen
