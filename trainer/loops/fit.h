#pragma once

#include <fulmen/core/signals.h>
#include <fulmen/trainer/loops/fit_loop.h>

namespace fulmen::detail {

/// One fit: what comes before and after its loop, and its part of a checkpoint.
class Fit {
 public:
  /// See FitPlan for the reader.
  explicit Fit(Run& run, std::unique_ptr<BatchReader> own_reader = nullptr);
  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;
  ~Fit();

  /// Resumes, or checks the validation, and calls the hooks up to `on_train_start`.
  void start();
  /// See FitLoop::run.
  bool advance() {
    is_done_ = is_done_ || loop.run();
    return is_done_;
  }
  /// Calls the hooks that end the fit, and saves.
  void finish();

  /// All ranks must call it.
  State state_dict() const;

 private:
  void load_state_dict(const State& state);
  void begin_random_numbers();

  Run& run_;
  ModuleFlags flags_;

 public:
  FitPlan plan;
  Optimization optimization;
  FitLoop loop;

 private:
  std::optional<SignalScope> signals_;
  /// A checkpoint takes this in place of the live state, until training has begun.
  std::optional<State> random_to_restore_;
  bool is_branched_ = false;
  bool has_started_ = false;
  bool is_done_ = true;
};

}  // namespace fulmen::detail
