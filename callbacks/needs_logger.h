#pragma once

#include <fulmen/core/console.h>
#include <fulmen/trainer/context.h>

namespace fulmen::detail {

/// For a callback whose whole work is to log.
inline void warn_without_logger(const Context& context, std::string_view callback) {
  const TrainerOptions& options = context.options();
  warn_if_unused(!options.logger && options.loggers.empty() && options.fast_dev_run == 0, callback,
                 "on any log while trainer.logger is false");
}

}  // namespace fulmen::detail
