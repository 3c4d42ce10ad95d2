#include <fmt/format.h>
#include <fulmen/callbacks/learning_rate_monitor.h>
#include <fulmen/callbacks/needs_logger.h>

namespace fulmen {

void LearningRateMonitorOptions::describe(Schema& schema) {
  schema.field("logging_interval", logging_interval, "Log in each step's row, or once per epoch")
      .one_of({"step", "epoch"});
  schema.field("log_momentum", log_momentum, "Also log momentum, or Adam's first beta");
  schema.field("log_weight_decay", log_weight_decay, "Also log weight decay");
  schema.unsupported("log_key_prefix", {}, "The names always start with 'lr-'.");
}

LearningRateMonitor::LearningRateMonitor(const Options& options)
    : options_(checked(options, "LearningRateMonitor")) {}

void LearningRateMonitor::on_fit_start(Context& context) {
  detail::warn_without_logger(context, "LearningRateMonitor");
  detail::warn_if_unused(
      context.options().log_every_n_steps == 0 && options_.logging_interval == "step",
      "LearningRateMonitor", "on any log while trainer.log_every_n_steps is 0");
}

void LearningRateMonitor::on_train_epoch_start(Context& context) {
  if (options_.logging_interval == "epoch") log_settings(context);
}

void LearningRateMonitor::on_train_batch_start(Context& context, const Batch& /*batch*/,
                                               int64_t /*index*/) {
  // The rate depends on whether the last step was skipped.
  if (options_.logging_interval == "step") context.later([&] { log_settings(context); });
}

void LearningRateMonitor::log_settings(Context& context) const {
  std::map<std::string, int> seen;
  for (size_t optimizer = 0; optimizer < context.optimizer_count(); ++optimizer) {
    const std::string name = "lr-" + context.optimizer_name(optimizer);
    const int earlier = seen[name]++;
    log_groups(context, earlier > 0 ? fmt::format("{}-{}", name, earlier) : name,
               context.group_settings(optimizer));
  }
}

void LearningRateMonitor::log_groups(Context& context, const std::string& optimizer,
                                     const std::vector<GroupSettings>& groups) const {
  for (size_t index = 0; index < groups.size(); ++index) {
    std::string name = optimizer;
    if (groups.size() > 1) name += fmt::format("/pg{}", index + 1);
    context.log(name, groups[index].lr);
    if (options_.log_momentum) context.log(name + "-momentum", groups[index].momentum.value_or(0));
    if (options_.log_weight_decay)
      context.log(name + "-weight_decay", groups[index].weight_decay.value_or(0));
  }
}

}  // namespace fulmen
