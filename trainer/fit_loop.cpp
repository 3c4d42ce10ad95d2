#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/core/signals.h>
#include <fulmen/trainer/batch_training.h>
#include <fulmen/trainer/checkpoint.h>
#include <fulmen/trainer/checkpoint_search.h>
#include <fulmen/trainer/evaluation.h>
#include <fulmen/trainer/fit_loop.h>
#include <fulmen/trainer/fit_plan.h>
#include <fulmen/trainer/module_flags.h>

namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;

// A signal waits for a validation that is quicker than this.
constexpr Duration kLongValidation(1);

class FitLoop : public Stateful {
 public:
  FitLoop(Run& run, const FitPlan& plan)
      : run_(run),
        status_(run.status()),
        state_(run.state()),
        options_(run.options()),
        stepper_(run.stepper()),
        plan_(plan),
        optimization_(run.blame(run.module(), "configure_optimizers",
                                [&] {
                                  return Optimization(run.module(), run.run_options(), stepper_,
                                                      {plan.planned_epochs, plan.planned_steps});
                                })),
        training_(run, plan_, optimization_),
        flags_(run.module()) {
    status_.optimization = &optimization_;
    status_.fit_state = this;
  }
  FitLoop(const FitLoop&) = delete;
  FitLoop& operator=(const FitLoop&) = delete;
  ~FitLoop() override {
    status_.optimization = nullptr;
    status_.fit_state = nullptr;
    status_.loop_metrics = nullptr;
  }

  void run(std::optional<State> checkpoint);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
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
  void run_epoch();
  void train_batch(const Batch& batch);
  void log_window(const Metrics& columns);
  void finish_batch();
  void validate();
  void finish_epoch();
  void call_epoch_end(bool monitors);
  void check_time();
  void stop_if_signalled();
  [[noreturn]] void interrupt() const;

  bool stopping_early() const;
  bool must_stop() const;
  bool done() const {
    return must_stop() || (plan_.max_epochs && status_.epoch >= *plan_.max_epochs);
  }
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
  SignalScope signals_{SignalScope::Response::defer};
  // A checkpoint takes these in place of the live values, until training has begun and while it
  // validates.
  std::optional<State> random_to_restore_;
  std::optional<State> training_flags_;

  Next next_ = Next::epoch_start;
  int64_t batch_ = 0;
  int64_t total_batches_ = 0;
  bool has_validated_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_validation_ = started_;
  Duration earlier_runs_{0};
  Duration validation_time_ = Duration::max();
};

void FitLoop::run(std::optional<State> checkpoint) {
  if (checkpoint) {
    load_state_dict(*checkpoint);
    state_.restore_listeners(*checkpoint);
  }
  const bool resumes = checkpoint.has_value();
  checkpoint.reset();
  training_.begin();
  run_.open_output();
  if (options_.enable_model_summary || options_.enable_progress_bar)
    note(stepper_.settings().table());
  if (options_.detect_anomaly && stepper_.settings().scaler.dynamic) {
    warn(
        "detect_anomaly also stops at the overflows that a dynamic loss scale causes by design. "
        "Set amp.loss_scale to 1 to see only real ones.");
  }
  run_.call("on_fit_start", &Hooks::on_fit_start);
  check_time();
  if (!resumes) sanity_check();
  if (plan_.train_batches == 0 || done())
    note(
        "There is nothing to train: the run has stopped, or is at its limit of epochs, steps, "
        "batches or time.");
  // A resumed run may still owe the hooks that end it.
  if (plan_.train_batches > 0 && (resumes || !done())) train();
  state_.save_last();
  run_.call("on_fit_end", &Hooks::on_fit_end);
  if (SignalScope::received() != 0) interrupt();
}

void FitLoop::sanity_check() {
  const int64_t wanted = options_.num_sanity_val_steps;
  if (!status_.has_validation || !plan_.val || wanted == 0) return;
  const Metrics before = status_.latest;
  status_.sanity_checking = true;
  for (const auto& callback : run_.callbacks()) {
    run_.watch(*callback, "on_sanity_check_start", [&] { callback->on_sanity_check_start(run_); });
  }
  const int64_t batches = wanted < 0 ? plan_.val_batches : std::min(wanted, plan_.val_batches);
  status_.has_validation = validate_in_fit(run_, *plan_.val, batches, {});
  for (const auto& callback : run_.callbacks()) {
    run_.watch(*callback, "on_sanity_check_end", [&] { callback->on_sanity_check_end(run_); });
  }
  status_.sanity_checking = false;
  status_.latest = before;
}

void FitLoop::train() {
  status_.loop_metrics = &metrics_;
  status_.in_training = true;
  run_.call("on_train_start", &Hooks::on_train_start);
  flags_.begin();
  // Only now, since the start-up hooks have had their effect on these in the first run already.
  if (const auto saved = std::exchange(random_to_restore_, std::nullopt))
    restore_random_state(*saved);
  if (const auto saved = std::exchange(training_flags_, std::nullopt))
    flags_.load_state_dict(*saved);
  started_ = last_validation_ = Clock::now();
  if (next_ != Next::epoch_start) run_epoch();
  while (!done()) run_epoch();
  state_.mark_resume_point();
  status_.loop_metrics = nullptr;
  run_.call("on_train_end", &Hooks::on_train_end);
  if (const std::string weight = stepper_.non_finite_weight(); !weight.empty()) warn(weight);
  if (const int64_t skipped = stepper_.skipped_windows(); 2 * skipped > status_.global_step) {
    warn(fmt::format("{} of {} steps were skipped.", skipped, status_.global_step));
  }
}

void FitLoop::run_epoch() {
  if (next_ == Next::epoch_start) {
    next_ = Next::batch;
    run_.call("on_train_epoch_start", &Hooks::on_train_epoch_start);
  }
  const bool same_batches = options_.overfit_batches.value() > 0;
  plan_.train.seek(same_batches ? 0 : status_.epoch, batch_, plan_.train_batches);
  if (next_ == Next::validation || next_ == Next::after_validation) finish_batch();
  while (next_ == Next::batch && batch_ < plan_.train_batches && !done()) {
    stop_if_signalled();
    train_batch(run_.next_batch(plan_.train).value());
    finish_batch();
  }
  finish_epoch();
}

void FitLoop::train_batch(const Batch& batch) {
  const int64_t index = batch_;
  metrics_.set_batch(batch.size());
  state_.hold_requests(true);
  run_.call("on_train_batch_start", &Hooks::on_train_batch_start, batch, index);
  Loss loss = training_.run_batch(batch, index);
  ++batch_;
  ++total_batches_;
  next_ = Next::validation;
  const std::optional<Metrics> columns = training_.finish_batch(index);
  if (batch_ == plan_.train_batches) optimization_.advance_epoch();
  check_time();

  state_.hold_requests(false);
  if (loss.value.defined()) loss.value = loss.value.detach();
  run_.call("on_train_batch_end", &Hooks::on_train_batch_end, loss, batch, index);
  metrics_.set_batch(std::nullopt);
  if (columns) log_window(*columns);
  state_.serve_requests();
  if (columns) stepper_.check_progress();
}

void FitLoop::log_window(const Metrics& columns) {
  Metrics row = metrics_.take_step_row();
  const int64_t every = options_.log_every_n_steps;
  if (every == 0 || (status_.global_step % every != 0 && !status_.stop_requested)) return;
  for (const auto& [name, value] : columns) row[name] = value;
  run_.write_row(std::move(row), status_.global_step - 1);
}

void FitLoop::finish_batch() {
  const bool may_validate = next_ == Next::validation && validates_in_this_epoch();
  const bool due = may_validate && validation_is_due();
  if (due || (may_validate && stopping_early())) {
    if (!due) state_.mark_resume_point();
    validate();
  }
  optimization_.observe(Interval::step, status_.latest, status_.has_validation && !has_validated_);
  next_ = Next::batch;
  const bool epoch_end_saves = batch_ >= plan_.train_batches || must_stop();
  if ((due || state_.last_is_behind()) && !epoch_end_saves) state_.save_last();
}

void FitLoop::validate() {
  stop_if_signalled();
  // With the state safe beforehand, a signal need not wait, and a failure loses nothing.
  const bool may_be_long = validation_time_ >= kLongValidation;
  if (may_be_long) state_.save_last();
  const Clock::time_point start = Clock::now();
  training_flags_ = flags_.state_dict();
  state_.hold_requests(true);
  const auto leave_if_signalled = [&] {
    if (may_be_long && SignalScope::received() != 0 && !training_.is_inside_window()) interrupt();
  };
  const auto note_end = [&] {
    next_ = Next::after_validation;
    has_validated_ = true;
    state_.hold_requests(false);
    validation_time_ = Clock::now() - start;
  };
  status_.has_validation =
      validate_in_fit(run_, plan_.val.value(), plan_.val_batches, {leave_if_signalled, note_end});
  training_flags_.reset();
  state_.serve_requests();
  last_validation_ = Clock::now();
}

void FitLoop::finish_epoch() {
  // An epoch that a limit cuts short stays open, so that a resumed run can complete it.
  const bool complete = batch_ >= plan_.train_batches;
  if (!complete) state_.mark_resume_point();
  if (next_ != Next::after_epoch) {
    metrics_.publish_epoch(status_.latest);
    call_epoch_end(/*monitors=*/false);
    run_.watch(run_.module(), "on_train_epoch_end",
               [&] { run_.module().on_train_epoch_end(run_); });
    if (complete) next_ = Next::after_epoch;
    call_epoch_end(/*monitors=*/true);
    run_.write_row(metrics_.publish_epoch(status_.latest), run_.row_step());
  }
  if (!complete) return;
  optimization_.observe(Interval::epoch, status_.latest, status_.has_validation && !has_validated_);
  metrics_.reset_epoch();
  ++status_.epoch;
  batch_ = 0;
  next_ = Next::epoch_start;
  if (done()) return;
  state_.save_last();
  if (SignalScope::received() != 0) interrupt();
}

void FitLoop::call_epoch_end(bool monitors) {
  for (const auto& callback : run_.callbacks()) {
    const Callback::Role role = callback->role();
    if ((role == Callback::Role::monitor || role == Callback::Role::checkpoint) != monitors)
      continue;
    run_.watch(*callback, "on_train_epoch_end", [&] { callback->on_train_epoch_end(run_); });
  }
}

void FitLoop::stop_if_signalled() {
  if (SignalScope::received() == 0 || training_.is_inside_window()) return;
  state_.save_last();
  interrupt();
}

void FitLoop::interrupt() const {
  const int signal = SignalScope::received();
  const std::string outcome =
      options_.enable_checkpointing
          ? fmt::format("The state is in {}; to go on, set ckpt_path to last.",
                        last_checkpoint_in(run_.run_dir()).string())
          : "Nothing was saved, since enable_checkpointing is false.";
  throw Interrupted(signal, fmt::format("Stopped by {} at step {}. {}", signal_name(signal),
                                        status_.global_step, outcome));
}

void FitLoop::check_time() {
  if (options_.max_time && elapsed() >= *options_.max_time) run_.request_stop();
}

bool FitLoop::stopping_early() const {
  return status_.stop_requested && !stepper_.window_is_open() &&
         status_.epoch >= options_.min_epochs.value_or(0) &&
         status_.global_step >= options_.min_steps.value_or(0);
}

bool FitLoop::must_stop() const {
  return stopping_early() || (plan_.max_steps && status_.global_step >= *plan_.max_steps);
}

bool FitLoop::validates_in_this_epoch() const {
  return status_.has_validation &&
         (status_.epoch + 1) % options_.check_val_every_n_epoch.value_or(1) == 0;
}

bool FitLoop::validation_is_due() const {
  if (const auto* interval = std::get_if<Duration>(&options_.val_check_interval)) {
    return Clock::now() - last_validation_ >= *interval;
  }
  return (options_.check_val_every_n_epoch ? batch_ : total_batches_) % plan_.val_interval == 0;
}

State FitLoop::state_dict() const {
  State state;
  state.set_integer("progress.epoch", status_.epoch);
  state.set_integer("progress.batch", batch_);
  state.set_integer("progress.total_batches", total_batches_);
  state.set_integer("progress.global_step", status_.global_step);
  state.set_integer("progress.evaluated_batches", status_.evaluated_batches);
  state.set_integer("progress.next", static_cast<int64_t>(next_));
  state.set_integer("progress.epoch_batches", plan_.train_batches);
  state.set_integer("progress.batch_size", plan_.train.options().batch_size);
  state.set_integer("progress.samples", plan_.train.dataset()->size());
  state.set_text(kBatchesKey, std::to_string(total_batches_));
  // As text, so that equal runs have equal tensors.
  state.set_text("seconds", fmt::format("{}", elapsed().count()));
  state.set_part("optimizer", optimization_.state_dict());
  state.set_part("precision", run_.precision().state_dict());
  // The loaders' positions follow from the progress.
  state.set_tensor("loader.train.seed", plan_.train.state_dict().tensor("seed"));
  if (plan_.val) state.set_tensor("loader.val.seed", plan_.val->state_dict().tensor("seed"));
  state.set_part("metrics.latest", to_state(status_.latest));
  state.set_part("metrics.train", metrics_.state_dict());
  state.set_part("random", random_to_restore_ ? *random_to_restore_ : random_state());
  state.set_part("flags", training_flags_ ? *training_flags_ : flags_.state_dict());
  state.set_part("replay", training_.state_dict());
  return state;
}

// The batch size or the data may have changed. The epoch then goes on from the same sample.
int64_t FitLoop::resumed_batch(const State& progress) const {
  const int64_t batch = progress.integer("batch");
  if (batch > 0 && batch >= progress.integer("epoch_batches")) return plan_.train_batches;
  const int64_t samples = batch * progress.integer("batch_size");
  return std::max<int64_t>(
      0, std::min(samples / plan_.train.options().batch_size, plan_.train_batches - 1));
}

void restore_seed(DataLoader& loader, const State& saved) {
  State state = loader.state_dict();
  state.merge(saved);
  loader.load_state_dict(state);
}

void FitLoop::load_state_dict(const State& state) {
  status_.epoch = state.integer("progress.epoch");
  batch_ = resumed_batch(state.part("progress"));
  total_batches_ = state.integer("progress.total_batches");
  status_.global_step = state.integer("progress.global_step");
  status_.evaluated_batches = state.integer("progress.evaluated_batches");
  has_validated_ = status_.evaluated_batches > 0;
  next_ = static_cast<Next>(state.integer("progress.next"));
  earlier_runs_ = Duration(Node::scalar(state.text("seconds")).as_number().value_or(0));
  if (const int64_t samples = state.integer("progress.samples");
      samples != plan_.train.dataset()->size()) {
    warn(
        fmt::format("the training data had {} samples, and now has {}. The rest of this epoch may "
                    "repeat or miss some.",
                    samples, plan_.train.dataset()->size()));
  }
  run_.precision().load_state_dict(state.part("precision"));
  optimization_.resume(state.part("optimizer"),
                       status_.epoch + (batch_ >= plan_.train_batches ? 1 : 0));
  restore_seed(plan_.train, state.part("loader.train"));
  if (plan_.val) restore_seed(*plan_.val, state.part("loader.val"));
  random_to_restore_ = state.part("random");
  training_flags_ = state.part("flags");
  status_.latest = to_metrics(state.part("metrics.latest"));
  metrics_.load_state_dict(state.part("metrics.train"));
  // A finished window's row was the first run's to write.
  if (!stepper_.window_is_open()) metrics_.take_step_row();
  training_.load_state_dict(state.part("replay"));
}

}  // namespace

void fit(Run& run) {
  const FitPlan plan = run.blame(run.data(), "train_dataloader or val_dataloader",
                                 [&] { return FitPlan(run.options(), run.data()); });
  run.status().num_batches = plan.train_batches;
  run.status().planned_steps = plan.planned_steps;
  run.status().has_validation = plan.val_batches > 0;
  // Weights first: configure_optimizers may look at them.
  std::optional<State> checkpoint = run.state().load_start();
  FitLoop(run, plan).run(std::move(checkpoint));
}

}  // namespace fulmen::detail
