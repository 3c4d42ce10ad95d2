#pragma once

#include <fulmen/trainer/optimizers.h>
#include <fulmen/trainer/trainer_options.h>

namespace fulmen::detail {

/// When the config's schedule advances. Without an interval of its own, throws OptionError if the
/// schedule's lengths suit the other interval better than its default. The two counts are where
/// the fit is planned to end, if that is known.
Interval schedule_interval(const OptimizerConfig& config, const TrainerOptions& options,
                           std::optional<int64_t> planned_epochs,
                           std::optional<int64_t> planned_steps);

}  // namespace fulmen::detail
