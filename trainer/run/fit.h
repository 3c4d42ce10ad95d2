#pragma once

#include <fulmen/core/signals.h>
#include <fulmen/trainer/loops/fit_loop.h>
#include <fulmen/trainer/loops/step_hooks.h>
#include <fulmen/trainer/run/run.h>

namespace fulmen::detail {

/// One fit: the parts that only it needs, what comes before and after its loop, and its share of a
/// checkpoint.
class Fit final : public Stateful {
 public:
  /// See FitPlan for the reader.
  explicit Fit(Run& run, std::unique_ptr<BatchReader> own_reader = nullptr);
  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;
  ~Fit() override;

  /// Resumes, or checks the validation, and calls the hooks up to `on_train_start`.
  void start();
  /// See FitLoop::run.
  bool advance();
  /// Calls the hooks that end the fit, and saves.
  void finish();

  /// All ranks must call it.
  State state_dict() const override;
  void load_state_dict(const State& state) override;

  // For the Context.
  const FitPlan& plan() const { return plan_; }
  Optimization& optimization() { return optimization_; }
  bool validates() const { return validation_.is_on(); }

 private:
  std::unique_ptr<BatchTraining> make_training();
  void begin_random_numbers();

  Run& run_;
  ModuleFlags flags_{run_.module};
  FitPlan plan_;
  Stopping stopping_{plan_.limits, run_.progress};
  Optimization optimization_;
  StepLog step_log_{run_.log, run_.backlog, run_.options.log_every_n_steps};
  /// A checkpoint computes their values so far, which changes nothing that is summed.
  mutable LoopMetrics metrics_{/*is_training=*/true};
  StepHooks step_hooks_{run_.hooks,    run_.window, run_.guard,
                        optimization_, step_log_,   run_.trainer.output};
  std::unique_ptr<BatchTraining> training_ = make_training();
  FitValidation validation_{plan_,  run_.progress, run_.evaluation, run_.boundary,
                            flags_, run_.strategy, run_.group};
  FitLoop loop_{run_.progress, plan_,         stopping_,    run_.runner, *training_,
                validation_,   optimization_, run_.hooks,   run_.sync,   run_.log,
                metrics_,      step_log_,     run_.boundary};

  std::optional<SignalScope> signals_;
  /// A checkpoint takes this in place of the live state, until training has begun.
  std::optional<State> random_to_restore_;
  bool is_branched_ = false;
  bool has_started_ = false;
  bool is_done_ = true;
};

}  // namespace fulmen::detail
