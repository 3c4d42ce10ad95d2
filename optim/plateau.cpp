#include <fulmen/core/metric_mode.h>
#include <fulmen/optim/plateau.h>

namespace fulmen {

void ReduceLROnPlateauOptions::describe(Schema& schema) {
  schema.field("monitor", monitor, "The logged metric to watch");
  detail::describe_mode(schema, mode);
  schema.field("factor", factor, "Multiplies the rate at each reduction").min(0).below(1);
  schema.field("patience", patience, "Checks without improvement to put up with").min(0);
  schema.field("threshold", threshold, "The smallest change that is an improvement").min(0);
  schema.field("threshold_mode", threshold_mode, "Whether the threshold is relative or absolute")
      .one_of({"rel", "abs"});
  schema.field("cooldown", cooldown, "Checks to sit out after a reduction").min(0);
  schema.field("min_lr", min_lr, "The lowest rate: one, or one for each group").min(0);
  schema.field("eps", eps, "A smaller reduction than this is not made").min(0);
  schema.without_effect("verbose");
}

ReduceLROnPlateau::ReduceLROnPlateau(const Options& given)
    : SchedulerWith(given), mode_(detail::mode_of(options().monitor, options().mode)) {}

double ReduceLROnPlateau::learning_rate(const SchedulePoint& point) const {
  const double floor = detail::value_for_group(options().min_lr, point, "min_lr");
  double rate = point.base_lr;
  for (int64_t done = 0; done < reductions_; ++done) {
    const double lower = std::max(rate * options().factor, floor);
    if (rate - lower <= options().eps) break;
    rate = lower;
  }
  return rate;
}

bool ReduceLROnPlateau::improves(double metric) const {
  const double sign = mode_ == "min" ? -1 : 1;
  if (!best_) return sign * metric > -std::numeric_limits<double>::infinity();
  const double step = sign * options().threshold;
  const double bar = options().threshold_mode == "rel" ? *best_ * (1 + step) : *best_ + step;
  return sign * metric > sign * bar;
}

void ReduceLROnPlateau::observe(double metric) {
  ++checks_without_gain_;
  if (improves(metric)) {
    best_ = metric;
    checks_without_gain_ = 0;
  }
  if (cooldown_left_ > 0) {
    --cooldown_left_;
    checks_without_gain_ = 0;
  }
  if (checks_without_gain_ > options().patience) {
    ++reductions_;
    cooldown_left_ = options().cooldown;
    checks_without_gain_ = 0;
  }
}

State ReduceLROnPlateau::state_dict() const {
  State state;
  state.set_text("watches", options().monitor + " " + mode_);
  if (best_) state.set_number("best", *best_);
  state.set_integer("checks_without_gain", checks_without_gain_);
  state.set_integer("cooldown_left", cooldown_left_);
  state.set_integer("reductions", reductions_);
  return state;
}

void ReduceLROnPlateau::load_state_dict(const State& state) {
  reductions_ = state.integer("reductions");
  if (state.text("watches") != options().monitor + " " + mode_) return;
  best_ = state.contains("best") ? std::optional(state.number("best")) : std::nullopt;
  checks_without_gain_ = state.integer("checks_without_gain");
  cooldown_left_ = state.integer("cooldown_left");
}

}  // namespace fulmen
