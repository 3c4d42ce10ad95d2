#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/loops/evaluation.h>
#include <fulmen/trainer/loops/fit_loop.h>
#include <fulmen/trainer/unused_options.h>

namespace fulmen::detail {
namespace {

// A signal waits for a validation that is quicker than this.
constexpr Duration kLongValidation(1);

}  // namespace

FitLoop::FitLoop(Run& run, const FitPlan& plan)
    : run_(run),
      status_(run.status()),
      state_(run.state()),
      options_(run.options()),
      stepper_(run.stepper()),
      plan_(plan),
      optimization_(run.blame(run.module(), "configure_optimizers",
                              [&] {
                                return Optimization(run.module(), run.run_options(), stepper_,
                                                    {plan.planned_epochs, plan.planned_steps,
                                                     run.options().fast_dev_run > 0},
                                                    status_.named_groups);
                              })),
      training_(run, plan_, optimization_),
      flags_(run.module()) {
  if (options_.handle_signals) signals_.emplace(SignalScope::Response::defer);
  status_.plan = &plan_;
  status_.optimization = &optimization_;
  status_.fit_state = this;
}

FitLoop::~FitLoop() {
  run_.backlog().settle_or_drop();
  status_.plan = nullptr;
  status_.optimization = nullptr;
  status_.fit_state = nullptr;
  status_.loop_metrics = nullptr;
}

void FitLoop::run(std::optional<State> checkpoint) {
  if (checkpoint) load_state_dict(*checkpoint);
  const bool resumes = checkpoint.has_value();
  checkpoint.reset();
  if (!resumes) stepper_.equalize_ranks();
  training_.begin();
  batch_end_needs_metrics_ = run_.batch_end_needs_metrics();
  run_.open_output();
  if (options_.enable_model_summary || options_.enable_progress_bar)
    note(stepper_.settings().table());
  if (options_.detect_anomaly && stepper_.settings().scaler.dynamic) {
    warn(
        "detect_anomaly also stops at the overflows that a dynamic loss scale causes by design. "
        "Set amp.loss_scale to 1 to see only real ones.");
  }
  warn_of_unused_options(run_, plan_);
  run_.call_and_settle("on_fit_start", &Hooks::on_fit_start);
  check_time();
  run_.agree("the start of the fit");
  if (!resumes) sanity_check();
  if (plan_.train_batches == 0 || done())
    note(
        "There is nothing to train: the run has stopped, or is at its limit of epochs, steps, "
        "batches or time.");
  // A resumed run may still owe the hooks that end it.
  if (plan_.train_batches > 0 && (resumes || !done())) train();
  state_.save_last();
  run_.call_and_settle("on_fit_end", &Hooks::on_fit_end);
  if (run_.signal() != 0) interrupt();
}

void FitLoop::sanity_check() {
  const int64_t wanted = options_.num_sanity_val_steps;
  if (!status_.has_validation || !plan_.val || wanted == 0) return;
  const MetricStore before = status_.metrics;
  status_.sanity_checking = true;
  for (const auto& callback : run_.callbacks()) {
    run_.watch(*callback, "on_sanity_check_start", [&] { callback->on_sanity_check_start(run_); });
  }
  const int64_t batches = wanted < 0 ? plan_.val_batches : std::min(wanted, plan_.val_batches);
  status_.has_validation = validate_in_fit(run_, *plan_.val, batches, {});
  for (const auto& callback : run_.callbacks()) {
    run_.watch(*callback, "on_sanity_check_end", [&] { callback->on_sanity_check_end(run_); });
  }
  run_.agree_and_settle("on_sanity_check_end");
  status_.sanity_checking = false;
  status_.metrics = before;
}

void FitLoop::train() {
  status_.loop_metrics = &metrics_;
  status_.in_training = true;
  run_.call_and_settle("on_train_start", &Hooks::on_train_start);
  flags_.begin();
  // Only now, since the start-up hooks have had their effect on these in the first run already.
  begin_random_numbers();
  if (const auto saved = std::exchange(training_flags_, std::nullopt))
    flags_.load_state_dict(*saved);
  started_ = last_validation_ = Clock::now();
  if (next_ != Next::epoch_start) run_epoch();
  while (!done()) run_epoch();
  state_.mark_resume_point();
  status_.loop_metrics = nullptr;
  run_.call_and_settle("on_train_end", &Hooks::on_train_end);
  if (const std::string weight = stepper_.non_finite_weight(); !weight.empty()) warn(weight);
  if (const int64_t skipped = stepper_.skipped_windows(); 2 * skipped > status_.global_step) {
    warn(fmt::format("{} of {} steps were skipped.", skipped, status_.global_step));
  }
}

void FitLoop::seek_training_data() {
  const bool same_batches = options_.overfit_batches.value() > 0;
  plan_.train.seek(same_batches ? 0 : status_.epoch, batch_, plan_.train_batches);
}

void FitLoop::run_epoch() {
  if (next_ == Next::epoch_start) {
    next_ = Next::batch;
    run_.call_and_settle("on_train_epoch_start", &Hooks::on_train_epoch_start);
  }
  seek_training_data();
  if (next_ == Next::validation || next_ == Next::after_validation) finish_batch();
  while (next_ == Next::batch && batch_ < plan_.train_batches && !done()) {
    stop_if_signalled();
    train_batch(run_.next_batch(plan_.train).value());
    finish_batch();
  }
  finish_epoch();
}

void FitLoop::train_batch(const Batch& loaded) {
  const int64_t index = batch_;
  const Batch batch = without_stand_in(loaded, plan_.train, index);
  metrics_.set_batch(batch.size());
  status_.metrics.set_batches(total_batches_ + 1);
  state_.hold_requests(true);
  run_.call("on_train_batch_start", &Hooks::on_train_batch_start, batch, index);
  Loss loss = training_.run_batch(loaded, index);
  ++batch_;
  ++total_batches_;
  next_ = Next::validation;
  const bool ends_window = training_.finish_batch(index);
  if (batch_ == plan_.train_batches) optimization_.advance_epoch();
  check_time();
  status_.validation_is_due = validation_is_due();
  if (batch_end_needs_metrics_) run_.agree("the end of a training batch");

  state_.hold_requests(false);
  if (loss.value.defined()) loss.value = loss.value.detach();
  run_.call_together("on_train_batch_end", &Hooks::on_train_batch_end, loss, batch, index);
  metrics_.set_batch(std::nullopt);
  if (ends_window) log_window();
  state_.serve_requests();
  if (ends_window) run_.backlog().add([this] { stepper_.check_progress(); });
}

void FitLoop::log_window() {
  const int64_t every = options_.log_every_n_steps;
  const bool is_due = every > 0 && (status_.global_step % every == 0 || stopping_early());
  run_.backlog().add([this, is_due, step = status_.global_step - 1] {
    Metrics row = metrics_.take_step_row();
    if (!is_due) return;
    for (const auto& [name, value] : training_.columns()) row[name] = value;
    run_.write_row(std::move(row), step);
  });
}

void FitLoop::finish_batch() {
  const bool may_validate = next_ == Next::validation && validates_in_this_epoch();
  const std::optional<bool> decided = std::exchange(status_.validation_is_due, std::nullopt);
  const bool due = may_validate && (decided ? *decided : validation_is_due());
  if (due || (may_validate && stopping_early())) {
    if (!due) state_.mark_resume_point();
    validate();
  }
  if (status_.stop_requested && !has_trained_enough() && !std::exchange(has_put_stop_off_, true))
    note("A stop was asked for, but training goes on until min_epochs and min_steps are met.");
  run_.backlog().add([this, may_be_missing = status_.has_validation && !has_validated_] {
    optimization_.observe(Interval::step, status_.metrics, may_be_missing);
  });
  next_ = Next::batch;
  const bool epoch_end_saves = batch_ >= plan_.train_batches || must_stop();
  if ((due || state_.last_is_behind()) && !epoch_end_saves && saves_last_in(status_.epoch))
    state_.save_last();
}

void FitLoop::validate() {
  run_.agree_and_settle("the start of validation");
  stop_if_signalled();
  // With the state safe beforehand, a signal need not wait, and a failure loses nothing.
  const bool may_be_long = run_.group().any("validation", validation_time_ >= kLongValidation) &&
                           saves_last_in(status_.epoch);
  if (may_be_long) state_.save_last();
  // This ends the loader's thread, which may be waiting for its turn with the data set's lock held.
  if (plan_.val.value().dataset() == plan_.train.dataset()) seek_training_data();
  const Clock::time_point start = Clock::now();
  if (stepper_.window_is_open()) stepper_.broadcast_buffers();
  training_flags_ = flags_.state_dict();
  state_.hold_requests(true);
  const auto leave_if_signalled = [&] {
    if (may_be_long && run_.signal() != 0 && !training_.is_inside_window()) interrupt();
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
  run_.agree_and_settle("the end of an epoch");
  // An epoch that a limit cuts short stays open, so that a resumed run can complete it.
  const bool complete = batch_ >= plan_.train_batches;
  if (!complete) state_.mark_resume_point();
  if (next_ != Next::after_epoch) {
    metrics_.publish_epoch(status_.metrics);
    call_epoch_end(/*monitors=*/false);
    run_.watch(run_.module(), "on_train_epoch_end",
               [&] { run_.module().on_train_epoch_end(run_); });
    run_.agree_and_settle("on_train_epoch_end");
    if (complete) next_ = Next::after_epoch;
    call_epoch_end(/*monitors=*/true);
    run_.agree_and_settle("on_train_epoch_end");
    run_.write_row(metrics_.publish_epoch(status_.metrics), run_.row_step());
  }
  if (!complete) return;
  optimization_.observe(Interval::epoch, status_.metrics,
                        status_.has_validation && !has_validated_);
  metrics_.reset_epoch();
  ++status_.epoch;
  batch_ = 0;
  next_ = Next::epoch_start;
  if (done()) return;
  if (saves_last_in(status_.epoch - 1) || run_.signal() != 0) state_.save_last();
  if (run_.signal() != 0) interrupt();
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
  if (run_.signal() == 0 || training_.is_inside_window()) return;
  state_.save_last();
  interrupt();
}

void FitLoop::interrupt() const {
  const int signal = run_.signal();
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

bool FitLoop::has_trained_enough() const {
  return status_.epoch >= options_.min_epochs.value_or(0) &&
         status_.global_step >= options_.min_steps.value_or(0);
}

bool FitLoop::stopping_early() const {
  return status_.stop_requested && !stepper_.window_is_open() && has_trained_enough();
}

bool FitLoop::must_stop() const {
  return stopping_early() || (plan_.max_steps && status_.global_step >= *plan_.max_steps);
}

bool FitLoop::saves_last_in(int64_t epoch) const {
  const int64_t every = options_.save_last_every_n_epochs;
  return every > 0 && (epoch + 1) % every == 0;
}

bool FitLoop::validates_in_this_epoch() const {
  return status_.has_validation &&
         (status_.epoch + 1) % options_.check_val_every_n_epoch.value_or(1) == 0;
}

bool FitLoop::validation_is_due() const {
  if (!validates_in_this_epoch()) return false;
  if (const auto* interval = std::get_if<Duration>(&options_.val_check_interval)) {
    return run_.group().any("val_check_interval", Clock::now() - last_validation_ >= *interval);
  }
  return (options_.check_val_every_n_epoch ? batch_ : total_batches_) % plan_.val_interval == 0;
}

void fit(Run& run) {
  const FitPlan plan = run.blame(run.data(), "train_dataloader or val_dataloader", [&] {
    return FitPlan(
        run.options(), run.data(), [&](const DataLoader& loader) { return run.shared_out(loader); },
        run.status().accumulation);
  });
  run.status().num_batches = plan.train_batches;
  run.status().planned_steps = plan.planned_steps;
  run.status().has_validation = plan.val_batches > 0;
  FitLoop(run, plan).run(run.loader().take_checkpoint());
}

}  // namespace fulmen::detail
