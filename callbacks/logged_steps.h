#pragma once

#include <fulmen/trainer/context.h>

namespace fulmen::detail {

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
