#include <fmt/format.h>
#include <fulmen/plugins/step/skip_limit.h>
#include <fulmen/trainer/loops/fit_loop.h>

namespace fulmen::detail {

using Next = Progress::Next;

// A resumed run enters wherever `progress_.next` says.
bool FitLoop::run() {
  while (progress_.next != Next::epoch_start || !stopping.is_done()) {
    if (progress_.next == Next::epoch_start) {
      if (plan_.train->is_waiting()) return false;
      start_epoch();
    }
    plan_.train->seek(progress_.epoch, progress_.batch, std::nullopt);
    if (progress_.next == Next::validation || progress_.next == Next::after_validation)
      finish_batch();
    while (!progress_.epoch_is_complete && !stopping.is_done()) {
      if (!training.is_inside_window()) run_.checkpointer.stop_if_signalled();
      if (plan_.train->is_waiting()) return false;
      const std::optional<BatchItem> item = run_.next_batch(*plan_.train);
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
  run_.hooks.call(kTrainEpochStart);
}

void FitLoop::train_batch(const BatchItem& item) {
  const Batch batch = item.for_hooks();
  metrics.set_batch(batch.size());
  run_.log.store.set_batches(progress_.total_batches + 1);
  run_.checkpointer.hold_requests(true);
  run_.hooks.call(kTrainBatchStart, batch, item.index);

  Loss loss = training.run_batch(item);
  ++progress_.batch;
  ++progress_.total_batches;
  progress_.epoch_is_complete = item.is_last;
  progress_.next = Next::validation;
  const bool has_stepped = training.step_if_due(item);
  if (has_stepped) {
    ++progress_.global_step;
    training.report_step();
  }
  if (item.is_last) optimization_.advance_epoch();

  stopping.check_time();
  progress_.validation_is_due = validation.is_due();
  if (batch_end_needs_metrics) run_.boundary.meet("the end of a training batch");
  run_.checkpointer.hold_requests(false);
  if (loss.value.defined()) loss.value = loss.value.detach();
  run_.hooks.call(kTrainBatchEnd, loss, batch, item.index);
  metrics.set_batch(std::nullopt);

  const int64_t every = run_.options.log_every_n_steps;
  if (has_stepped)
    training.log_window(every > 0 && (progress_.global_step % every == 0 || stopping.is_early()));
  run_.checkpointer.serve_requests();
  if (has_stepped) run_.backlog.add([this] { check_skip_limit(run_.step); });
}

void FitLoop::finish_batch() {
  const bool may_validate = progress_.next == Next::validation && validation.is_in_this_epoch();
  const std::optional<bool> decided = std::exchange(progress_.validation_is_due, std::nullopt);
  const bool is_due = may_validate && (decided ? *decided : validation.is_due());
  if (is_due || (may_validate && stopping.is_early())) {
    if (!is_due) run_.checkpointer.mark_resume_point();
    validation.run([this] { progress_.next = Next::after_validation; });
  }
  stopping.note_if_put_off();
  run_.backlog.add([this, may_be_missing = validation.is_awaited()] {
    optimization_.observe(Interval::step, run_.log.store, may_be_missing);
  });
  progress_.next = Next::batch;

  const bool epoch_end_saves = progress_.epoch_is_complete || stopping.is_now();
  if ((is_due || run_.checkpointer.last_is_behind()) && !epoch_end_saves &&
      run_.checkpointer.saves_last_in(progress_.epoch))
    run_.checkpointer.save_last();
}

void FitLoop::finish_epoch() {
  run_.boundary.flush("the end of an epoch");
  if (progress_.next != Next::after_epoch) end_epoch_in_hooks();
  optimization_.observe(Interval::epoch, run_.log.store, validation.is_awaited());
  metrics.reset_epoch();
  progress_ = {.epoch = progress_.epoch + 1,
               .global_step = progress_.global_step,
               .total_batches = progress_.total_batches};
  if (stopping.is_done()) return;
  run_.checkpointer.stop_if_signalled();
  if (run_.checkpointer.saves_last_in(progress_.epoch - 1)) run_.checkpointer.save_last();
}

// The epoch stays open, so that a resumed run can complete it.
void FitLoop::cut_epoch_short() {
  if (progress_.next == Next::epoch_start) return;
  run_.boundary.flush("the end of an epoch");
  run_.checkpointer.mark_resume_point();
  end_epoch_in_hooks();
}

void FitLoop::step_open_window() {
  // A resumed run goes on filling the window.
  run_.checkpointer.mark_resume_point();
  training.step_if_due({.is_last = true});
  ++progress_.global_step;
  training.report_step();
  const int64_t every = run_.options.log_every_n_steps;
  training.log_window(every > 0 && progress_.global_step % every == 0);
}

void FitLoop::end_epoch_in_hooks() {
  run_.log.publish_epoch(metrics);
  run_.hooks.call(kTrainEpochEnd);
  if (progress_.epoch_is_complete) progress_.next = Next::after_epoch;
  run_.hooks.call(kTrainEpochEndForMonitors);
  run_.log.write_row(run_.log.publish_epoch(metrics), run_.log.row_step());
}

void FitLoop::resume(const State& checkpoint) {
  const State saved = checkpoint.part("progress");
  progress_.batch = saved.integer("batch");
  progress_.total_batches = saved.integer("total_batches");
  progress_.next = static_cast<Next>(saved.integer("next"));
  progress_.epoch_is_complete =
      progress_.batch > 0 && progress_.batch >= saved.integer("epoch_batches");
  // The loaders that the checkpoint was written with.
  const int64_t loaded = progress_.epoch - (progress_.next == Next::epoch_start ? 1 : 0);
  const int64_t every = run_.options.reload_dataloaders_every_n_epochs;
  if (every > 0 && loaded >= every) plan_.load(loaded);
  plan_.train->find_position(checkpoint, progress_);
}

}  // namespace fulmen::detail
