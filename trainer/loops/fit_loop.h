#pragma once

#include <fulmen/core/signals.h>
#include <fulmen/trainer/checkpoint/module_flags.h>
#include <fulmen/trainer/loops/batch_training.h>

namespace fulmen::detail {

/// The body of Trainer::fit.
void fit(Run& run);

/// The loop over epochs and batches. fit_resume.cpp saves and restores where it stands.
class FitLoop : public Stateful {
 public:
  FitLoop(Run& run, const FitPlan& plan);
  FitLoop(const FitLoop&) = delete;
  FitLoop& operator=(const FitLoop&) = delete;
  ~FitLoop() override;

  void run(std::optional<State> checkpoint);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  using Clock = std::chrono::steady_clock;

  /// What is to be done next. A checkpoint can be written from any hook, and the run that resumes
  /// from it must neither repeat nor miss what follows. The numbers are in checkpoints.
  enum class Next : uint8_t {
    epoch_start = 0,
    batch = 1,
    validation = 2,
    after_validation = 3,
    after_epoch = 4
  };

  void sanity_check();
  void train();
  void begin_random_numbers();
  void seek_training_data();
  void run_epoch();
  void train_batch(const Batch& loaded);
  void log_window();
  void finish_batch();
  void validate();
  void finish_epoch();
  void call_epoch_end(bool monitors);
  void check_time();
  void stop_if_signalled();
  [[noreturn]] void interrupt() const;

  bool has_trained_enough() const;
  bool stopping_early() const;
  bool must_stop() const;
  bool done() const {
    return must_stop() || (plan_.max_epochs && status_.epoch >= *plan_.max_epochs);
  }
  bool saves_last_in(int64_t epoch) const;
  bool validates_in_this_epoch() const;
  bool validation_is_due() const;
  int64_t resumed_batch(const State& progress) const;
  Duration elapsed() const { return Clock::now() - started_ + earlier_runs_; }

  Run& run_;
  Status& status_;
  RunState& state_;
  const TrainerOptions& options_;
  Stepper& stepper_;
  FitPlan plan_;
  Optimization optimization_;
  BatchTraining training_;
  ModuleFlags flags_;
  LoopMetrics metrics_;
  std::optional<SignalScope> signals_;
  // A checkpoint takes these in place of the live values, until training has begun and while it
  // validates.
  std::optional<State> random_to_restore_;
  std::optional<State> training_flags_;

  Next next_ = Next::epoch_start;
  int64_t batch_ = 0;
  int64_t total_batches_ = 0;
  bool has_validated_ = false;
  bool has_put_stop_off_ = false;
  bool is_branched_ = false;
  bool batch_end_needs_metrics_ = true;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_validation_ = started_;
  Duration earlier_runs_{0};
  Duration validation_time_ = Duration::max();
};

}  // namespace fulmen::detail
