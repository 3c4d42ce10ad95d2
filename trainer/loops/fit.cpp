#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/plugins/step/skip_limit.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/loops/fit.h>
#include <fulmen/trainer/unused_options.h>

namespace fulmen::detail {
namespace {

// Marks a random state that is a rank's own, not a copy of rank 0's.
constexpr const char* kIsBranched = "is_branched";

std::string split_of_validation(size_t loader) {
  return loader == 0 ? "val" : fmt::format("val_{}", loader);
}

bool acts_on_metrics(const Dispatcher::Listener& listener) {
  return listener.role != Callback::Role::progress_bar &&
         listener.role != Callback::Role::checkpoint;
}

}  // namespace

Fit::Fit(Run& run, std::unique_ptr<BatchReader> own_reader)
    : run_(run),
      flags_(run.module),
      plan(run, std::move(own_reader)),
      optimization(run, plan.planned_epochs, plan.planned_steps),
      loop(run, run.progress_, plan, optimization, flags_) {
  if (run.options.handle_signals) signals_.emplace(SignalScope::Response::defer);
  run.fit = this;
}

Fit::~Fit() {
  run_.backlog.flush_or_drop();
  run_.finished_fit_ = run_.outline();
  run_.fit = nullptr;
  run_.log.loop = nullptr;
}

void Fit::start() {
  const TrainerOptions& options = run_.options;
  std::optional<State> checkpoint = run_.loader.take_checkpoint();
  const bool resumes = checkpoint.has_value();
  if (!resumes) run_.step.strategy.setup();
  run_.step.strategy.shard(run_.step.updates());
  if (resumes) load_state_dict(*std::exchange(checkpoint, std::nullopt));
  run_.step.model.allow_present_infinities();
  loop.training.set_up_clipping();
  loop.batch_end_needs_metrics =
      run_.group.any("the hooks of a batch",
                     std::ranges::any_of(run_.hooks.listeners(kTrainBatchEnd), acts_on_metrics));
  run_.open_output();
  const PrecisionSettings& precision = settings_of(run_.step.plugin);
  if (options.enable_model_summary || options.enable_progress_bar) note(precision.table());
  if (options.detect_anomaly && precision.scaler.dynamic) {
    warn(
        "detect_anomaly also stops at the overflows that a dynamic loss scale causes by design. "
        "Set amp.loss_scale to 1 to see only real ones.");
  }
  warn_of_unused_options(run_.context, plan);

  run_.hooks.call(kFitStart);
  loop.stopping.check_time();
  run_.boundary.meet("the start of the fit");
  if (!resumes && loop.validation.is_on() && options.num_sanity_val_steps != 0)
    run_.evaluation.sanity_check(plan.val);
  if (plan.train->size() == 0 || loop.stopping.is_done())
    note(
        "There is nothing to train: the run has stopped, or is at its limit of epochs, steps, "
        "batches or time.");
  // A resumed run may still owe the hooks that end it.
  if (plan.train->size() == 0 || (!resumes && loop.stopping.is_done())) return;

  has_started_ = true;
  is_done_ = false;
  run_.log.loop = &loop.metrics;
  run_.hooks.call(kTrainStart);
  flags_.begin();
  // Only now, since the start-up hooks have had their effect on these in the first run already.
  begin_random_numbers();
  if (const std::optional<State> saved = flags_.release()) flags_.load_state_dict(*saved);
  loop.stopping.start_clock();
  loop.validation.start_clock();
}

void Fit::finish() {
  if (!is_done_) {
    if (loop.training.is_inside_window()) {
      note("The last batches make a step of their own, since their window was not full.");
      loop.step_open_window();
    }
    loop.cut_epoch_short();
  }
  run_.step.strategy.unshard();
  if (has_started_) {
    run_.checkpointer.mark_resume_point();
    run_.log.loop = nullptr;
    run_.hooks.call(kTrainEnd);
    run_.backlog.flush();
    if (!run_.run_options.may_diverge) check_result(run_.step, run_.options.fast_dev_run > 0);
    if (const int64_t skipped = run_.step.skipped_windows();
        2 * skipped > run_.progress.global_step)
      warn(fmt::format("{} of {} steps were skipped.", skipped, run_.progress.global_step));
  }
  run_.checkpointer.save_last();
  run_.hooks.call(kFitEnd);
  if (run_.boundary.signal() != 0) run_.checkpointer.interrupt();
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
  plan.train->save(state, "train");
  for (size_t loader = 0; loader < plan.val.size(); ++loader)
    plan.val[loader]->save(state, split_of_validation(loader));
  state.set_text(kBatchesKey, std::to_string(progress.total_batches));
  // As text, so that equal runs have equal tensors.
  state.set_text("seconds", fmt::format("{}", loop.stopping.elapsed().count()));
  state.set_part("optimizer", optimization.state_dict());
  // The step's own comes second, so that it is whole whatever a plugin overrides.
  state.set_part("precision", run_.step.plugin.state_dict());
  state.set_part("precision", run_.step.state_dict());
  state.set_text(std::string("precision.") + kPluginKey, run_.step.plugin.state_key());
  state.set_part("metrics", run_.log.store.state_dict());
  state.set_part("metrics.train", loop.metrics.state_dict());
  state.set_part("metrics.with_state", loop.metrics.with_state->state_of_all_ranks(run_.group));
  state.set_part("random", random_to_restore_ ? *random_to_restore_ : random_state(run_.device));
  if (is_branched_) state.set_integer(std::string("random.") + kIsBranched, 1);
  state.set_part("flags", flags_.state_dict());
  state.set_part("replay", loop.training.state_dict());
  return state;
}

void Fit::load_state_dict(const State& state) {
  const Progress& progress = run_.progress;
  loop.resume(state);
  plan.train->restore(state, "train");
  for (size_t loader = 0; loader < plan.val.size(); ++loader)
    plan.val[loader]->restore(state, split_of_validation(loader));
  run_.evaluation.batches_done = state.integer("progress.evaluated_batches");
  loop.stopping.earlier_runs =
      Duration(Node::scalar(state.text("seconds")).as_number().value_or(0));
  const State precision = state.part("precision");
  // An early checkpoint lacks this if its plugin left it out.
  if (precision.contains("windows")) run_.step.load_state_dict(precision);
  run_.step.plugin.load_state_dict(precision);
  optimization.resume(state.part("optimizer"),
                      progress.epoch + (progress.epoch_is_complete ? 1 : 0));
  random_to_restore_ = state.part("random");
  flags_.hold(state.part("flags"));
  run_.log.store.set_batches(progress.total_batches);
  run_.log.store.load_state_dict(state.part("metrics"));
  loop.metrics.load_state_dict(state.part("metrics.train"));
  loop.metrics.with_state->load(state.part("metrics.with_state"), run_.group);
  // A finished window's row was the first run's to write.
  if (!run_.step.window_is_open()) loop.metrics.take_step_row();
  loop.training.load_state_dict(state.part("replay"));
}

}  // namespace fulmen::detail
