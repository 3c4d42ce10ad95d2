#include <fulmen/optim/schedules.h>

#include <algorithm>
#include <cmath>

namespace fulmen {
namespace {

double progress(int64_t count, int64_t total) {
  return static_cast<double>(std::min(count, total)) / static_cast<double>(total);
}

double decayed(double rate, double gamma, int64_t times) {
  return rate * std::pow(gamma, static_cast<double>(times));
}

}  // namespace

void StepLROptions::describe(Schema& schema) {
  schema.field("step_size", step_size, "Epochs or steps between decays").required().min(1);
  schema.field("gamma", gamma, "The factor of each decay").min(0);
  detail::describe_common_schedule_options(schema);
}

double StepLR::learning_rate(const SchedulePoint& point) const {
  return decayed(point.base_lr, options().gamma, point.count / options().step_size);
}

void MultiStepLROptions::describe(Schema& schema) {
  schema.field("milestones", milestones, "The epochs or steps at which to decay").required().min(0);
  schema.field("gamma", gamma, "The factor of each decay").min(0);
  detail::describe_common_schedule_options(schema);
}

double MultiStepLR::learning_rate(const SchedulePoint& point) const {
  const auto reached = [&](int64_t milestone) { return milestone <= point.count; };
  return decayed(point.base_lr, options().gamma,
                 std::ranges::count_if(options().milestones, reached));
}

void ExponentialLROptions::describe(Schema& schema) {
  schema.field("gamma", gamma, "The factor for each epoch or step").required().above(0);
  detail::describe_common_schedule_options(schema);
}

double ExponentialLR::learning_rate(const SchedulePoint& point) const {
  return decayed(point.base_lr, options().gamma, point.count);
}

// Until the rate has fallen by a hundredth.
int64_t ExponentialLR::shortest_run(Interval /*interval*/) const {
  return options().gamma < 1 ? 2 + std::llround(-0.01 / std::log(options().gamma)) : 2;
}

void LinearLROptions::describe(Schema& schema) {
  schema.field("start_factor", start_factor, "The first factor").above(0).max(1);
  schema.field("end_factor", end_factor, "The last factor").min(0).max(1);
  schema.field("total_iters", total_iters, "Epochs or steps from the one to the other").min(1);
  detail::describe_common_schedule_options(schema);
}

double LinearLR::learning_rate(const SchedulePoint& point) const {
  return point.base_lr * std::lerp(options().start_factor, options().end_factor,
                                   progress(point.count, options().total_iters));
}

void ConstantLROptions::describe(Schema& schema) {
  schema.field("factor", factor, "The factor on the rate at first").min(0).max(1);
  schema.field("total_iters", total_iters, "Epochs or steps that the factor lasts").min(1);
  detail::describe_common_schedule_options(schema);
}

double ConstantLR::learning_rate(const SchedulePoint& point) const {
  return point.base_lr * (point.count < options().total_iters ? options().factor : 1);
}

void PolynomialLROptions::describe(Schema& schema) {
  schema.field("total_iters", total_iters, "Epochs or steps until the rate is 0").min(1);
  schema.field("power", power, "The polynomial's degree").min(0);
  detail::describe_common_schedule_options(schema);
}

double PolynomialLR::learning_rate(const SchedulePoint& point) const {
  return point.base_lr *
         std::pow(1 - progress(point.count, options().total_iters), options().power);
}

}  // namespace fulmen
