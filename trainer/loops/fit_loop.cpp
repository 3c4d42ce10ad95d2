#include <fmt/format.h>
#include <fulmen/trainer/loops/fit_loop.h>

namespace fulmen::detail {
namespace {

using Next = Progress::Next;

bool acts_on_metrics(const Dispatcher::Listener& listener) {
  return listener.role != Callback::Role::progress_bar &&
         listener.role != Callback::Role::checkpoint;
}

}  // namespace

// A resumed run enters wherever `progress_.next` says.
bool FitLoop::run() {
  while (progress_.next != Next::epoch_start || !stopping_.is_done()) {
    if (progress_.next == Next::epoch_start) {
      if (plan_.train->is_waiting()) return false;
      start_epoch();
    }
    plan_.train->seek(progress_.epoch, progress_.batch, std::nullopt);
    if (progress_.next == Next::validation || progress_.next == Next::after_validation)
      finish_batch();

    while (!progress_.epoch_is_complete && !stopping_.is_done()) {
      boundary_.before_batch();
      if (plan_.train->is_waiting()) return false;
      const std::optional<BatchItem> item = runner_.next_batch(*plan_.train);
      if (!item) {
        throw OptionError(
            "data", fmt::format("has no batch for epoch {}. Override the stream's reset to start "
                                "it again, or lower trainer.max_epochs.",
                                progress_.epoch));
      }
      train_batch(*item);
      finish_batch();
    }

    if (!progress_.epoch_is_complete) {
      cut_epoch_short();
      break;
    }
    finish_epoch();
  }
  return true;
}

void FitLoop::start_epoch() {
  if (plan_.reloads_at(progress_.epoch)) plan_.load(progress_.epoch);
  progress_.next = Next::batch;
  hooks_.call(kTrainEpochStart);
}

void FitLoop::train_batch(const BatchItem& item) {
  const Batch batch = item.for_hooks();
  last_batch_size_ = batch.size();
  metrics_.set_batch(last_batch_size_);
  log_.store.set_batches(progress_.total_batches + 1);
  boundary_.in_batch();
  hooks_.call(kTrainBatchStart, batch, item.index);

  const BatchTraining::Place place = plan_.place_of(item, progress_.epoch);
  Loss loss = training_.run_batch(item, place);
  ++progress_.batch;
  ++progress_.total_batches;
  progress_.epoch_is_complete = item.is_last;
  progress_.next = Next::validation;
  const bool has_stepped = place.ends_window && step();
  note_window();
  if (item.is_last) optimization_.advance_epoch();
  if (stopping_.is_out_of_time()) sync_.request_stop();
  progress_.validation_is_due = validation_.is_due();

  if (batch_end_needs_metrics_) sync_.meet("the end of a training batch");
  boundary_.before_closing_hooks();
  if (loss.value.defined()) loss.value = loss.value.detach();
  hooks_.call(kTrainBatchEnd, loss, batch, item.index);
  metrics_.set_batch(std::nullopt);
  if (has_stepped) step_log_.write_row(progress_.global_step, stopping_.is_early());
  boundary_.after_closing_hooks();
}

bool FitLoop::step() {
  if (!training_.step()) return false;
  training_.end_step(progress_.global_step++);
  return true;
}

void FitLoop::note_window() {
  progress_.has_gradients = training_.has_gradients();
  progress_.is_inside_window = training_.is_inside_window();
}

void FitLoop::finish_batch() {
  const bool may_validate = progress_.next == Next::validation && validation_.is_in_this_epoch();
  const std::optional<bool> decided = std::exchange(progress_.validation_is_due, std::nullopt);
  const bool is_due = may_validate && (decided ? *decided : validation_.is_due());
  if (is_due || (may_validate && stopping_.is_early())) {
    if (!is_due) boundary_.before_ending();
    validation_.run([this] { progress_.next = Next::after_validation; });
  }
  stopping_.note_if_put_off();
  log_.once_recorded([this, may_be_missing = validation_.is_awaited()] {
    optimization_.observe(Interval::step, log_.store, may_be_missing);
  });
  progress_.next = Next::batch;
  boundary_.after_batch(is_due, progress_.epoch_is_complete || stopping_.is_now());
}

void FitLoop::finish_epoch() {
  sync_.flush("the end of an epoch");
  if (progress_.next != Next::after_epoch) end_epoch_in_hooks();
  optimization_.observe(Interval::epoch, log_.store, validation_.is_awaited());
  metrics_.reset_epoch();
  ++progress_.epoch;
  progress_.batch = 0;
  progress_.epoch_is_complete = false;
  progress_.next = Next::epoch_start;
  if (!stopping_.is_done()) boundary_.after_epoch();
}

// The epoch stays open, so that a resumed run can complete it.
void FitLoop::cut_epoch_short() {
  if (progress_.next == Next::epoch_start) return;
  sync_.flush("the end of an epoch");
  boundary_.before_ending();
  end_epoch_in_hooks();
}

void FitLoop::end_epoch_in_hooks() {
  log_.publish_epoch(metrics_);
  hooks_.call(kTrainEpochEnd);
  if (progress_.epoch_is_complete) progress_.next = Next::after_epoch;
  hooks_.call(kTrainEpochEndForMonitors);
  log_.write_row(log_.publish_epoch(metrics_), log_.moment().step);
}

void FitLoop::leave() {
  if (progress_.is_inside_window) {
    note("The last batches make a step of their own, since their window was not full.");
    // A resumed run goes on filling the window.
    boundary_.before_ending();
    // A closure runs the batches again, and they may log.
    metrics_.set_batch(last_batch_size_);
    step();
    metrics_.set_batch(std::nullopt);
    note_window();
    step_log_.write_row(progress_.global_step, /*is_last=*/false);
  }
  cut_epoch_short();
}

void FitLoop::resume(const State& checkpoint) {
  const State saved = checkpoint.part("progress");
  progress_.batch = saved.integer("batch");
  progress_.total_batches = saved.integer("total_batches");
  progress_.next = static_cast<Next>(saved.integer("next"));
  progress_.epoch_is_complete =
      progress_.batch > 0 && progress_.batch >= saved.integer("epoch_batches");
  note_window();
  // The loaders that the checkpoint was written with.
  const int64_t loaded = progress_.epoch - (progress_.next == Next::epoch_start ? 1 : 0);
  const int64_t every = plan_.options().reload_dataloaders_every_n_epochs;
  if (every > 0 && loaded >= every) plan_.load(loaded);
  plan_.train->find_position(checkpoint, progress_);
}

FitLoop::FitLoop(Progress& progress, FitPlan& plan, Stopping& stopping, ModuleRunner& runner,
                 BatchTraining& training, FitValidation& validation, Optimization& optimization,
                 Dispatcher& hooks, RankSync& sync, MetricLog& log, LoopMetrics& metrics,
                 StepLog& step_log, Boundary& boundary)
    : progress_(progress),
      plan_(plan),
      stopping_(stopping),
      runner_(runner),
      training_(training),
      validation_(validation),
      optimization_(optimization),
      hooks_(hooks),
      sync_(sync),
      log_(log),
      metrics_(metrics),
      step_log_(step_log),
      boundary_(boundary),
      batch_end_needs_metrics_(sync.group().any(
          "the hooks of a batch",
          std::ranges::any_of(hooks.listeners(kTrainBatchEnd), acts_on_metrics))) {}

}  // namespace fulmen::detail
