#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/plugins/step/skip_limit.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/loops/automatic_training.h>
#include <fulmen/trainer/loops/manual_training.h>
#include <fulmen/trainer/loops/unused_options.h>
#include <fulmen/trainer/run/fit.h>

namespace fulmen::detail {
namespace {

// Marks a random state that is a rank's own, not a copy of rank 0's.
constexpr const char* kIsBranched = "is_branched";

std::string split_of_validation(size_t loader) {
  return loader == 0 ? "val" : fmt::format("val_{}", loader);
}

}  // namespace

Fit::Fit(Run& run, std::unique_ptr<BatchReader> own_reader)
    : run_(run),
      plan_(run.options, run.data, run.readers, run.hooks, run.context.scheduled_accumulation(),
            std::move(own_reader)),
      optimization_(run.module, run.run_options, plan_, run.context.named_groups(), run.model,
                    run.strategy, run.hooks) {
  if (run.options.handle_signals) signals_.emplace(SignalScope::Response::defer);
  run.context.set_fit(this);
  run.collector.set_fit(this);
}

Fit::~Fit() {
  run_.backlog.flush_or_drop();
  run_.context.set_fit(nullptr);
  run_.collector.set_fit(nullptr);
  run_.log.loop = nullptr;
  run_.window.close();
}

std::unique_ptr<BatchTraining> Fit::make_training() {
  Step::Request request = step_hooks_.request(run_.module, run_.group);
  if (dynamic_cast<ManualModule*>(&run_.module) == nullptr) {
    return std::make_unique<AutomaticTraining>(run_.runner, run_.window, run_.step, run_.guard,
                                               step_hooks_, std::move(request),
                                               run_.model.update(0).may_use_closure);
  }
  if (std::ranges::any_of(plan_.accumulation,
                          [](const auto& entry) { return entry.second != 1; })) {
    throw OptionError("trainer.accumulate_grad_batches",
                      "must be 1 under manual optimization, in every epoch. To accumulate, step "
                      "only in every nth manual_step.");
  }
  return std::make_unique<ManualTraining>(run_.runner, run_.window, run_.step, run_.guard,
                                          step_hooks_, std::move(request), run_.group.is_job());
}

void Fit::start() {
  const TrainerOptions& options = run_.options;
  std::optional<State> checkpoint = run_.loader.take_checkpoint();
  const bool resumes = checkpoint.has_value();
  if (!resumes) run_.strategy.setup();
  run_.strategy.shard();
  if (resumes) load_state_dict(*std::exchange(checkpoint, std::nullopt));
  run_.model.allow_present_infinities();
  run_.open_output();
  const PrecisionSettings& precision = run_.precision.settings();
  if (options.enable_model_summary || options.enable_progress_bar) note(precision.table());
  if (options.detect_anomaly && precision.scaler.dynamic) {
    warn(
        "detect_anomaly also stops at the overflows that a dynamic loss scale causes by design. "
        "Set amp.loss_scale to 1 to see only real ones.");
  }
  warn_of_unused_options(run_.context, plan_);

  run_.hooks.call(kFitStart);
  if (stopping_.is_out_of_time()) run_.sync.request_stop();
  run_.sync.meet("the start of the fit");
  if (!resumes && validation_.is_on() && options.num_sanity_val_steps != 0)
    run_.evaluation.sanity_check(plan_.val, options.num_sanity_val_steps);
  if (plan_.train->size() == 0 || stopping_.is_done())
    note(
        "There is nothing to train: the run has stopped, or is at its limit of epochs, steps, "
        "batches or time.");
  // A resumed run may still owe the hooks that end it.
  if (plan_.train->size() == 0 || (!resumes && stopping_.is_done())) return;

  has_started_ = true;
  is_done_ = false;
  run_.log.loop = &metrics_;
  run_.hooks.call(kTrainStart);
  flags_.begin();
  // Only now, since the start-up hooks have had their effect on these in the first run already.
  begin_random_numbers();
  if (const std::optional<State> saved = flags_.release()) flags_.load_state_dict(*saved);
  stopping_.start_clock();
  validation_.start_clock();
}

bool Fit::advance() {
  try {
    is_done_ = is_done_ || loop_.run();
  } catch (const Interrupted&) {
    // All ranks stop here for a signal, and the module is to keep whole weights.
    if (run_.sync.signal() != 0) run_.strategy.unshard();
    throw;
  }
  return is_done_;
}

void Fit::finish() {
  if (!is_done_) loop_.leave();
  run_.strategy.unshard();
  if (has_started_) {
    run_.boundary.before_ending();
    run_.log.loop = nullptr;
    run_.hooks.call(kTrainEnd);
    run_.backlog.flush();
    if (!run_.run_options.may_diverge)
      check_result(run_.model, run_.precision, run_.options.fast_dev_run > 0);
    if (const int64_t skipped = run_.step.skipped_windows();
        2 * skipped > run_.progress.global_step)
      warn(fmt::format("{} of {} steps were skipped.", skipped, run_.progress.global_step));
  }
  run_.boundary.before_fit_end();
  run_.hooks.call(kFitEnd);
  run_.boundary.after_fit();
}

// Ranks that drew the same numbers would drop out the same units.
void Fit::begin_random_numbers() {
  const std::optional<State> saved = std::exchange(random_to_restore_, std::nullopt);
  if (saved) restore_random_state(*saved, run_.device);
  if (run_.group.rank() == 0) return;
  if (!saved || !saved->contains(kIsBranched)) branch_random_state(run_.group.rank(), run_.device);
  is_branched_ = true;
}

State Fit::state_dict() const {
  // A resumed run whose epoch has no batch left is never given the Metric objects.
  run_.log.compute_epoch(metrics_);
  const Progress& progress = run_.progress;
  State state;
  state.set_integer("progress.epoch", progress.epoch);
  state.set_integer("progress.batch", progress.batch);
  state.set_integer("progress.total_batches", progress.total_batches);
  state.set_integer("progress.global_step", progress.global_step);
  state.set_integer("progress.evaluated_batches", run_.evaluation.batches_done);
  state.set_integer("progress.next", static_cast<int64_t>(progress.next));
  // As far as it is known. The reader may know better.
  state.set_integer("progress.epoch_batches",
                    progress.batch + (progress.epoch_is_complete ? 0 : 1));
  plan_.train->save(state, "train");
  for (size_t loader = 0; loader < plan_.val.size(); ++loader)
    plan_.val[loader]->save(state, split_of_validation(loader));
  state.set_text(kBatchesKey, std::to_string(progress.total_batches));
  // As text, so that equal runs have equal tensors.
  state.set_text("seconds", fmt::format("{}", stopping_.elapsed().count()));
  state.set_part("optimizer", optimization_.state_dict());
  // The step's own comes second, so that it is whole whatever a plugin overrides.
  state.set_part("precision", run_.users.state_of(*run_.trainer.precision));
  state.set_part("precision", run_.step.state_dict());
  state.set_text(std::string("precision.") + kPluginKey, run_.trainer.precision->state_key());
  state.set_part("metrics", run_.log.store.state_dict());
  state.set_part("metrics.train", metrics_.state_dict());
  state.set_part("metrics.with_state", metrics_.with_state->state_of_all_ranks(run_.group));
  state.set_part("random", random_to_restore_ ? *random_to_restore_ : random_state(run_.device));
  if (is_branched_) state.set_integer(std::string("random.") + kIsBranched, 1);
  state.set_part("flags", flags_.state_dict());
  state.set_part("replay", training_->state_dict());
  return state;
}

void Fit::load_state_dict(const State& state) {
  const Progress& progress = run_.progress;
  const State precision = state.part("precision");
  run_.step.load_state_dict(precision);
  run_.users.load(*run_.trainer.precision, precision);
  loop_.resume(state);
  plan_.train->restore(state, "train");
  for (size_t loader = 0; loader < plan_.val.size(); ++loader)
    plan_.val[loader]->restore(state, split_of_validation(loader));
  run_.evaluation.batches_done = state.integer("progress.evaluated_batches");
  stopping_.set_earlier_time(Duration(Node::scalar(state.text("seconds")).as_number().value_or(0)));
  optimization_.resume(state.part("optimizer"),
                       progress.epoch + (progress.epoch_is_complete ? 1 : 0));
  random_to_restore_ = state.part("random");
  flags_.hold(state.part("flags"));
  run_.log.store.set_batches(progress.total_batches);
  run_.log.store.load_state_dict(state.part("metrics"));
  metrics_.load_state_dict(state.part("metrics.train"));
  metrics_.with_state->load(state.part("metrics.with_state"), run_.group);
  // A finished window's row was the first run's to write.
  if (!run_.window.is_open()) metrics_.take_step_row();
  training_->load_state_dict(state.part("replay"));
}

}  // namespace fulmen::detail
