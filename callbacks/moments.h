#pragma once

#include <fulmen/core/console.h>
#include <fulmen/trainer/context.h>

// When the built-in callbacks act.
namespace fulmen::detail {

/// Lightning's default: at an epoch's end, unless validation runs at other times than that.
inline bool acts_at_epoch_end(const Context& context) {
  const auto* interval = std::get_if<BatchCount>(&context.options().val_check_interval);
  return !context.has_validation() ||
         (context.options().check_val_every_n_epoch == 1 && interval != nullptr &&
          interval->is_fraction() && interval->value() == 1);
}

/// Whether saved state is for the metric and mode that a callback has now. It says so if not.
inline bool watches_the_same(const std::string& callback, const std::string& saved,
                             const std::string& present) {
  if (saved != present) {
    warn(callback + " starts afresh: its state in the checkpoint is for '" + saved +
         "', and it now has '" + present + "'. Callbacks of one class are matched in order.");
  }
  return saved == present;
}

/// Whether a step, or a batch of an evaluation, is one of those that get a row.
inline bool is_logged(const Context& context, int64_t step,
                      std::optional<int64_t> every = std::nullopt) {
  const int64_t interval = every.value_or(context.options().log_every_n_steps);
  return interval > 0 && (step + 1) % interval == 0;
}

/// The step that an evaluation's rows go to.
inline int64_t last_step(const Context& context) {
  return std::max<int64_t>(context.global_step() - 1, 0);
}

}  // namespace fulmen::detail
