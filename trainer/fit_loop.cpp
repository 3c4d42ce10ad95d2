#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/trainer/batch_training.h>
#include <fulmen/trainer/checkpoint.h>
#include <fulmen/trainer/evaluation.h>
#include <fulmen/trainer/fit_loop.h>
#include <fulmen/trainer/fit_plan.h>

namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;

class FitLoop : public Stateful {
 public:
  FitLoop(Run& run, const FitPlan& plan)
      : run_(run),
        status_(run.status()),
        options_(run.options()),
        stepper_(run.stepper()),
        plan_(plan),
        optimization_(run.module(), run.run_options(), stepper_,
                      {plan.planned_epochs, plan.planned_steps}),
        training_(run, plan_, optimization_) {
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
  void finish_epoch();
  void call_epoch_end(bool monitors);
  void save_last();
  void check_time();

  bool stopping_early() const;
  bool must_stop() const;
  bool done() const {
    return must_stop() || (plan_.max_epochs && status_.epoch >= *plan_.max_epochs);
  }
  bool validation_is_due() const;
  Duration elapsed() const { return Clock::now() - started_ + earlier_runs_; }

  Run& run_;
  Status& status_;
  const TrainerOptions& options_;
  Stepper& stepper_;
  FitPlan plan_;
  Optimization optimization_;
  BatchTraining training_;
  LoopMetrics metrics_;

  Next next_ = Next::epoch_start;
  int64_t batch_ = 0;
  int64_t total_batches_ = 0;
  bool has_validated_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_validation_ = started_;
  Duration earlier_runs_{0};
};

void FitLoop::run(std::optional<State> checkpoint) {
  if (checkpoint) {
    load_state_dict(*checkpoint);
    run_.restore_listeners(*checkpoint);
  }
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
  if (!checkpoint) sanity_check();
  if (plan_.train_batches > 0 && !done()) {
    status_.loop_metrics = &metrics_;
    status_.in_training = true;
    run_.call("on_train_start", &Hooks::on_train_start);
    // Only now, since the start-up hooks drew their random numbers in the first run already.
    if (checkpoint) restore_random_state(checkpoint->part("random"));
    checkpoint.reset();
    train();
  } else {
    note("There is nothing to train: the run is at its limit of epochs, steps, batches or time.");
  }
  save_last();
  run_.call("on_fit_end", &Hooks::on_fit_end);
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
  started_ = last_validation_ = Clock::now();
  while (!done()) run_epoch();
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
  while (next_ == Next::batch && !must_stop()) {
    const std::optional<Batch> batch = plan_.train.next();
    if (!batch) break;
    train_batch(run_.converted(*batch));
    finish_batch();
  }
  finish_epoch();
}

void FitLoop::train_batch(const Batch& batch) {
  const int64_t index = batch_;
  metrics_.set_batch(batch.size());
  run_.call("on_train_batch_start", &Hooks::on_train_batch_start, batch, index);
  Loss loss = training_.run_batch(batch, index);
  ++batch_;
  ++total_batches_;
  next_ = Next::validation;
  const std::optional<Metrics> columns = training_.finish_batch(index);
  if (batch_ == plan_.train_batches) optimization_.advance_epoch();
  check_time();

  if (loss.value.defined()) loss.value = loss.value.detach();
  run_.call("on_train_batch_end", &Hooks::on_train_batch_end, loss, batch, index);
  metrics_.set_batch(std::nullopt);
  if (!columns) return;
  log_window(*columns);
  stepper_.check_progress();
}

void FitLoop::log_window(const Metrics& columns) {
  Metrics row = metrics_.take_step_row();
  const int64_t every = options_.log_every_n_steps;
  if (every == 0 || (status_.global_step % every != 0 && !status_.stop_requested)) return;
  for (const auto& [name, value] : columns) row[name] = value;
  run_.write_row(std::move(row), status_.global_step - 1);
}

void FitLoop::finish_batch() {
  const bool validates = next_ == Next::validation && validation_is_due();
  if (validates && plan_.val) {
    status_.has_validation = validate_in_fit(run_, *plan_.val, plan_.val_batches, [this] {
      next_ = Next::after_validation;
      has_validated_ = true;
    });
    last_validation_ = Clock::now();
  }
  optimization_.observe(Interval::step, status_.latest, status_.has_validation && !has_validated_);
  next_ = Next::batch;
  const bool epoch_end_saves = batch_ >= plan_.train_batches || must_stop();
  if ((validates || status_.checkpoint_written) && !epoch_end_saves) save_last();
}

void FitLoop::finish_epoch() {
  // An epoch that a limit cuts short stays open, so that a resumed run can complete it.
  const bool complete = batch_ >= plan_.train_batches;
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
  if (!done()) save_last();
}

void FitLoop::call_epoch_end(bool monitors) {
  for (const auto& callback : run_.callbacks()) {
    const Callback::Role role = callback->role();
    if ((role == Callback::Role::monitor || role == Callback::Role::checkpoint) != monitors)
      continue;
    run_.watch(*callback, "on_train_epoch_end", [&] { callback->on_train_epoch_end(run_); });
  }
}

void FitLoop::save_last() {
  if (options_.enable_checkpointing) {
    run_.save_checkpoint(last_checkpoint_in(run_.run_dir()), /*weights_only=*/false);
  }
  status_.checkpoint_written = false;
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

bool FitLoop::validation_is_due() const {
  const std::optional<int64_t>& every_n_epochs = options_.check_val_every_n_epoch;
  if (!status_.has_validation || (status_.epoch + 1) % every_n_epochs.value_or(1) != 0)
    return false;
  if (stopping_early()) return true;
  if (const auto* interval = std::get_if<Duration>(&options_.val_check_interval)) {
    return Clock::now() - last_validation_ >= *interval;
  }
  return (every_n_epochs ? batch_ : total_batches_) % plan_.val_interval == 0;
}

State FitLoop::state_dict() const {
  State state;
  state.set_integer("progress.epoch", status_.epoch);
  state.set_integer("progress.batch", batch_);
  state.set_integer("progress.total_batches", total_batches_);
  state.set_integer("progress.global_step", status_.global_step);
  state.set_integer("progress.evaluated_batches", status_.evaluated_batches);
  state.set_integer("progress.next", static_cast<int64_t>(next_));
  state.set_number("progress.seconds", elapsed().count());
  state.set_part("optimizer", optimization_.state_dict());
  state.set_part("precision", run_.precision().state_dict());
  state.set_part("loader", plan_.train.state_dict());
  state.set_part("metrics.latest", to_state(status_.latest));
  state.set_part("metrics.train", metrics_.state_dict());
  state.set_part("random", random_state());
  state.set_part("replay", training_.state_dict());
  return state;
}

void FitLoop::load_state_dict(const State& state) {
  status_.epoch = state.integer("progress.epoch");
  batch_ = state.integer("progress.batch");
  total_batches_ = state.integer("progress.total_batches");
  status_.global_step = state.integer("progress.global_step");
  status_.evaluated_batches = state.integer("progress.evaluated_batches");
  has_validated_ = status_.evaluated_batches > 0;
  next_ = static_cast<Next>(state.integer("progress.next"));
  earlier_runs_ = Duration(state.number("progress.seconds"));
  optimization_.load_state_dict(state.part("optimizer"));
  run_.precision().load_state_dict(state.part("precision"));
  plan_.train.load_state_dict(state.part("loader"));
  status_.latest = to_metrics(state.part("metrics.latest"));
  metrics_.load_state_dict(state.part("metrics.train"));
  training_.load_state_dict(state.part("replay"));
}

}  // namespace

void fit(Run& run) {
  const FitPlan plan(run.options(), run.data());
  run.status().num_batches = plan.train_batches;
  run.status().planned_steps = plan.planned_steps;
  run.status().has_validation = plan.val_batches > 0;
  // Weights first: configure_optimizers may look at them.
  std::optional<State> checkpoint = run.load_start();
  FitLoop(run, plan).run(std::move(checkpoint));
}

}  // namespace fulmen::detail
