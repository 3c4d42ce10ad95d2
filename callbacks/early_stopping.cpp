#include <fmt/format.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/moments.h>
#include <fulmen/core/console.h>
#include <fulmen/core/metric_mode.h>

#include <cmath>

namespace fulmen {

void EarlyStoppingOptions::describe(Schema& schema) {
  schema.field("monitor", monitor, "The logged metric to watch").required();
  schema.field("min_delta", min_delta, "A smaller gain than this is no improvement").min(0);
  schema.field("patience", patience, "Stop after this many checks without improvement").min(0);
  schema.field("verbose", verbose, "Report each improvement");
  detail::describe_mode(schema, mode);
  schema.field("strict", strict, "Fail if the metric has not been logged");
  schema.field("check_finite", check_finite, "Stop when the metric is NaN or infinite");
  schema.field("stopping_threshold", stopping_threshold,
               "Stop once the metric is better than this");
  schema.field("divergence_threshold", divergence_threshold,
               "Stop once the metric is worse than this");
  schema.field("check_on_train_epoch_end", check_on_train_epoch_end,
               "Check after each epoch, not each validation; by default, when those are the same");
  schema.without_effect("log_rank_zero_only");
}

EarlyStopping::EarlyStopping(const Options& options)
    : options_(checked(options, "EarlyStopping")),
      mode_(detail::mode_of(options_.monitor, options_.mode)) {}

void EarlyStopping::setup(Context& /*context*/, Stage stage) {
  if (stage != Stage::fit) return;
  best_.reset();
  checks_without_gain_ = 0;
  checked_batches_.reset();
  has_validated_ = false;
  stop_.reset();
}

void EarlyStopping::on_fit_start(Context& context) {
  // If the resumed run had already stopped early, stop again, unless new options let it go on.
  if (stop_) stop_if_due(context, *std::exchange(stop_, std::nullopt));
}

bool EarlyStopping::checks_at_epoch_end(const Context& context) const {
  return options_.check_on_train_epoch_end.value_or(detail::acts_at_epoch_end(context));
}

void EarlyStopping::on_train_epoch_end(Context& context) {
  if (checks_at_epoch_end(context)) check(context);
}

void EarlyStopping::on_validation_end(Context& context) {
  has_validated_ = has_validated_ || !context.sanity_checking();
  if (!checks_at_epoch_end(context)) check(context);
}

void EarlyStopping::on_train_end(Context& context) {
  if (!checked_batches_ && !best_ && context.options().fast_dev_run == 0)
    warn(fmt::format("EarlyStopping never saw '{}', so it had no effect.", options_.monitor));
}

void EarlyStopping::check(Context& context) {
  if (context.stage() != Stage::fit || context.sanity_checking() ||
      context.options().fast_dev_run > 0)
    return;
  const std::optional<Measurement> measured = context.measurement(options_.monitor);
  if (!measured && options_.strict && (has_validated_ || !context.has_validation()))
    monitored_metric(context.metrics(), options_.monitor, "EarlyStopping");
  if (!measured || std::exchange(checked_batches_, measured->batches) == measured->batches) return;
  const double value = measured->value;
  const bool counts = !reason_to_stop({value, 0});
  if (counts) count(value);
  stop_if_due(context, {value, counts ? checks_without_gain_ : 0});
}

bool EarlyStopping::beats(double a, double b) const { return mode_ == "min" ? a < b : a > b; }

double EarlyStopping::best() const {
  return best_.value_or((mode_ == "min" ? 1 : -1) * std::numeric_limits<double>::infinity());
}

void EarlyStopping::count(double value) {
  if (!beats(value + (mode_ == "min" ? 1 : -1) * options_.min_delta, best())) {
    ++checks_without_gain_;
    return;
  }
  best_ = value;
  checks_without_gain_ = 0;
  if (options_.verbose)
    note(fmt::format("EarlyStopping: {} improved to {:.5g}.", options_.monitor, value));
}

std::optional<std::string> EarlyStopping::reason_to_stop(const Reading& reading) const {
  if (options_.check_finite && !std::isfinite(reading.value)) return "so not finite";
  if (options_.stopping_threshold && beats(reading.value, *options_.stopping_threshold)) {
    return "has passed stopping_threshold";
  }
  if (options_.divergence_threshold && beats(*options_.divergence_threshold, reading.value)) {
    return "has passed divergence_threshold";
  }
  if (reading.checks_without_gain < std::max<int64_t>(options_.patience, 1)) return std::nullopt;
  return fmt::format("has not improved on {:.5g} in {} checks", best(),
                     reading.checks_without_gain);
}

void EarlyStopping::stop_if_due(Context& context, const Reading& reading) {
  const auto reason = reason_to_stop(reading);
  if (!reason) return;
  note(
      fmt::format("EarlyStopping: {} is {:.5g} and {}.", options_.monitor, reading.value, *reason));
  stop_ = reading;
  context.request_stop();
}

State EarlyStopping::state_dict() const {
  State state;
  for (const char* name : {"watches", "identity"})
    state.set_text(name, options_.monitor + " " + mode_);
  if (best_) state.set_number("best", *best_);
  state.set_integer("checks_without_gain", checks_without_gain_);
  if (checked_batches_) state.set_integer("checked_batches", *checked_batches_);
  if (stop_) {
    state.set_number("stop.value", stop_->value);
    state.set_integer("stop.checks_without_gain", stop_->checks_without_gain);
  }
  return state;
}

void EarlyStopping::load_state_dict(const State& state) {
  if (!detail::watches_the_same("EarlyStopping", state.text("watches"),
                                options_.monitor + " " + mode_))
    return;
  if (state.contains("checked_batches")) checked_batches_ = state.integer("checked_batches");
  if (state.contains("best")) best_ = state.number("best");
  checks_without_gain_ = state.integer("checks_without_gain");
  if (state.contains("stop.value"))
    stop_ = {state.number("stop.value"), state.integer("stop.checks_without_gain")};
}

}  // namespace fulmen
