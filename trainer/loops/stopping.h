#pragma once

#include <fulmen/core/console.h>
#include <fulmen/core/option_types.h>
#include <fulmen/trainer/progress.h>

#include <chrono>
#include <utility>

namespace fulmen::detail {

struct Limits {
  std::optional<int64_t> max_epochs;
  std::optional<int64_t> max_steps;
  std::optional<Duration> max_time;
  /// A request to stop waits for these.
  int64_t min_epochs = 0;
  int64_t min_steps = 0;
};

/// When a fit ends: at its limit of epochs, steps or time, or on request.
class Stopping {
 public:
  Stopping(const Limits& limits, const Progress& progress) : limits_(limits), progress_(progress) {}

  /// A stop was asked for, and nothing stands in its way.
  bool is_early() const {
    return progress_.stop_requested && !progress_.has_gradients && has_trained_enough();
  }
  /// That, or the last step is done, though the epoch may not be.
  bool is_now() const {
    return is_early() || (limits_.max_steps && progress_.global_step >= *limits_.max_steps);
  }
  bool is_done() const {
    return is_now() || (limits_.max_epochs && progress_.epoch >= *limits_.max_epochs);
  }

  void note_if_put_off() {
    if (progress_.stop_requested && !has_trained_enough() && !std::exchange(has_noted_, true))
      note("A stop was asked for, but training goes on until min_epochs and min_steps are met.");
  }

  void start_clock() { started_ = std::chrono::steady_clock::now(); }
  /// The time that the runs before a resume have taken.
  void set_earlier_time(Duration time) { earlier_runs_ = time; }
  Duration elapsed() const { return std::chrono::steady_clock::now() - started_ + earlier_runs_; }
  /// By this rank's clock, so the caller turns it into a request to stop.
  bool is_out_of_time() const { return limits_.max_time && elapsed() >= *limits_.max_time; }

 private:
  bool has_trained_enough() const {
    return progress_.epoch >= limits_.min_epochs && progress_.global_step >= limits_.min_steps;
  }

  Limits limits_;
  const Progress& progress_;
  bool has_noted_ = false;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  Duration earlier_runs_{0};
};

}  // namespace fulmen::detail
