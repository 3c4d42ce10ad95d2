#include <fmt/format.h>
#include <fulmen/backend/device/stats.h>
#include <fulmen/callbacks/device_stats_monitor.h>
#include <fulmen/callbacks/moments.h>
#include <fulmen/callbacks/needs_logger.h>

namespace fulmen {

void DeviceStatsMonitorOptions::describe(Schema& schema) {
  schema.field("cpu_stats", cpu_stats, "Log the CPU's load and memory; by default, without a GPU");
}

DeviceStatsMonitor::DeviceStatsMonitor(const Options& options)
    : options_(checked(options, "DeviceStatsMonitor")) {}

void DeviceStatsMonitor::on_fit_start(Context& context) {
  detail::warn_without_logger(context, "DeviceStatsMonitor");
}

// The CPU's load is measured between two readings, so take the first one here.
void DeviceStatsMonitor::setup(Context& /*context*/, Stage /*stage*/) { device_stats(c10::kCPU); }

void DeviceStatsMonitor::log(Context& context, const std::string& hook, int64_t step) const {
  const bool on_cpu = context.device().is_cpu();
  Metrics stats = on_cpu ? Metrics() : device_stats(context.device());
  if (options_.cpu_stats.value_or(on_cpu)) stats.merge(device_stats(c10::kCPU));
  Metrics row;
  for (const auto& [name, value] : stats)
    row[fmt::format("DeviceStatsMonitor.{}/{}", hook, name)] = value;
  context.log_row(std::move(row), step);
}

void DeviceStatsMonitor::log_evaluation(Context& context, const std::string& hook,
                                        int64_t index) const {
  if (detail::is_logged(context, index)) log(context, hook, detail::last_step(context));
}

void DeviceStatsMonitor::on_train_batch_start(Context& context, const Batch& /*batch*/,
                                              int64_t /*index*/) {
  step_ = context.global_step();
  if (detail::is_logged(context, step_)) log(context, "on_train_batch_start", step_);
}

void DeviceStatsMonitor::on_train_batch_end(Context& context, const Loss& /*loss*/,
                                            const Batch& /*batch*/, int64_t /*index*/) {
  if (detail::is_logged(context, step_)) log(context, "on_train_batch_end", step_);
}

void DeviceStatsMonitor::on_validation_batch_start(Context& context, const Batch& /*batch*/,
                                                   int64_t index) {
  log_evaluation(context, "on_validation_batch_start", index);
}

void DeviceStatsMonitor::on_validation_batch_end(Context& context, const Batch& /*batch*/,
                                                 int64_t index) {
  log_evaluation(context, "on_validation_batch_end", index);
}

void DeviceStatsMonitor::on_test_batch_start(Context& context, const Batch& /*batch*/,
                                             int64_t index) {
  log_evaluation(context, "on_test_batch_start", index);
}

void DeviceStatsMonitor::on_test_batch_end(Context& context, const Batch& /*batch*/,
                                           int64_t index) {
  log_evaluation(context, "on_test_batch_end", index);
}

}  // namespace fulmen
