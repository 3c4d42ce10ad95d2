#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/loops/unused_options.h>
#include <fulmen/trainer/module.h>

namespace fulmen::detail {
namespace {

void check_clipping(const Context& context) {
  const TrainerOptions& options = context.options();
  bool clips = has_own_clipping(context.module());
  for (size_t optimizer = 0; optimizer < context.optimizer_count(); ++optimizer)
    clips = clips || context.gradient_clip_val(optimizer) > 0;
  const bool by_value = options.gradient_clip_algorithm == "value";
  warn_if_unused(by_value && !clips, "trainer.gradient_clip_algorithm",
                 "without gradient_clip_val");
  warn_if_unused(options.gradient_clip_norm_type != 2 && (by_value || !clips),
                 "trainer.gradient_clip_norm_type",
                 by_value ? "on a clip by value" : "without gradient_clip_val");
}

void check_validation(const TrainerOptions& options, const FitPlan& plan) {
  const auto* count = std::get_if<BatchCount>(&options.val_check_interval);
  const bool has_interval = count == nullptr || !count->is_fraction() || count->value() != 1;
  const int64_t every = options.check_val_every_n_epoch.value_or(1);
  if (plan.val.empty()) {
    warn_if_unused(has_interval, "trainer.val_check_interval", "without validation data");
    warn_if_unused(every > 1, "trainer.check_val_every_n_epoch", "without validation data");
    return;
  }
  if (!plan.planned_epochs || !plan.planned_steps || !plan.train->size()) return;
  int64_t window = 1;
  for (const auto& [epoch, batches] : plan.accumulation) window = std::max(window, batches);
  const double batches = std::min(
      static_cast<double>(*plan.planned_steps) * static_cast<double>(window),
      static_cast<double>(*plan.planned_epochs) * static_cast<double>(*plan.train->size()));
  if (every > *plan.planned_epochs ||
      (has_interval && static_cast<double>(plan.val_interval) > batches)) {
    warn(fmt::format(
        "the run ends before its first validation. Lower trainer.{}.",
        every > *plan.planned_epochs ? "check_val_every_n_epoch" : "val_check_interval"));
  }
}

void check_length(const TrainerOptions& options, const FitPlan& plan) {
  if (!plan.planned_epochs || !plan.planned_steps || !plan.train->size()) return;
  const std::string ends = fmt::format("past the run's end, after {} step(s) in {} epoch(s)",
                                       *plan.planned_steps, *plan.planned_epochs);
  warn_if_unused(options.min_epochs > plan.planned_epochs, "trainer.min_epochs", ends);
  warn_if_unused(options.min_steps > plan.planned_steps, "trainer.min_steps", ends);
  warn_if_unused(plan.accumulation.rbegin()->first >= *plan.planned_epochs,
                 "the schedule of accumulation", ends);
  if (options.log_every_n_steps > *plan.planned_steps &&
      options.log_every_n_steps != TrainerOptions().log_every_n_steps)
    warn("the run ends before it logs a training step. Lower trainer.log_every_n_steps.");
}

// One config serves many machines, so these are no mistakes.
void note_what_this_machine_lacks(const Context& context) {
  const TrainerOptions& options = context.options();
  if (options.benchmark == true && context.device().is_cpu())
    note("note: the run is on the CPU, so trainer.benchmark is not used.");
  if (options.update_kernels != "auto" && context.device().is_cpu())
    note("note: the run is on the CPU, so trainer.update_kernels is not used.");
  if (context.world_size() == 1 && options.strategy != StrategyOptions() &&
      !options.strategy.process_group_backend)
    note("note: the run has one rank, so trainer.strategy and its options are not used.");
}

// A part that is frozen as a whole, such as a teacher, is in that mode on purpose.
std::optional<std::string> first_in_evaluation_mode(const torch::nn::Module& module,
                                                    const std::string& name) {
  const std::vector<at::Tensor> parameters = module.parameters();
  if (!parameters.empty() && std::ranges::none_of(parameters, &at::Tensor::requires_grad))
    return std::nullopt;
  if (!module.is_training()) return name;
  for (const auto& child : module.named_children()) {
    const std::string inner = name.empty() ? child.key() : name + "." + child.key();
    if (auto found = first_in_evaluation_mode(*child.value(), inner)) return found;
  }
  return std::nullopt;
}

}  // namespace

void warn_of_unused_options(const Context& context, const FitPlan& plan) {
  const TrainerOptions& options = context.options();
  check_clipping(context);
  note_what_this_machine_lacks(context);
  if (options.fast_dev_run > 0 || plan.planned_steps == 0) return;
  check_validation(options, plan);
  check_length(options, plan);
  warn_if_unused(!options.enable_checkpointing && options.save_last_every_n_epochs > 1,
                 "trainer.save_last_every_n_epochs", "while enable_checkpointing is false");
}

void check_evaluation_mode(const Module& module) {
  const std::optional<std::string> name = first_in_evaluation_mode(module, "");
  if (!name) return;
  const std::string problem = fmt::format(
      "the module{} is in eval mode, so it trains without dropout, and with batch norm's "
      "statistics fixed. Call train() before fit, or call eval() in the setup hook if you mean it.",
      name->empty() ? "" : " '" + *name + "'");
  // The whole model is often left so by an evaluation; a part gets there only by being named.
  if (name->empty()) throw InputError(problem);
  warn(problem);
}

}  // namespace fulmen::detail
