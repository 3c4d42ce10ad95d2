// What a checkpoint needs to resume the fit loop.
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/loops/fit_loop.h>

namespace fulmen::detail {
namespace {

// Marks a random state that is a rank's own, not a copy of rank 0's.
constexpr const char* kIsBranched = "is_branched";

void restore_seed(DataLoader& loader, const State& saved) {
  State state = loader.state_dict();
  state.merge(saved);
  loader.load_state_dict(state);
}

}  // namespace

// Ranks that drew the same numbers would drop out the same units.
void FitLoop::begin_random_numbers() {
  const std::optional<State> saved = std::exchange(random_to_restore_, std::nullopt);
  if (saved) restore_random_state(*saved, run_.device());
  if (run_.is_global_zero()) return;
  if (!saved || !saved->contains(kIsBranched))
    branch_random_state(run_.global_rank(), run_.device());
  is_branched_ = true;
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
  state.set_integer("progress.batch_size", LoaderAccess::stride(plan_.train));
  state.set_integer("progress.samples", plan_.train.dataset()->size());
  state.set_text(kBatchesKey, std::to_string(total_batches_));
  // As text, so that equal runs have equal tensors.
  state.set_text("seconds", fmt::format("{}", elapsed().count()));
  state.set_part("optimizer", optimization_.state_dict());
  // The step's own comes second, so that it is whole whatever a plugin overrides.
  state.set_part("precision", run_.precision().state_dict());
  state.set_part("precision", stepper_.state_dict());
  state.set_text(std::string("precision.") + kPluginKey, run_.precision().state_key());
  // The loaders' positions follow from the progress.
  state.set_tensor("loader.train.seed", plan_.train.state_dict().tensor("seed"));
  if (plan_.val) state.set_tensor("loader.val.seed", plan_.val->state_dict().tensor("seed"));
  state.set_part("metrics", status_.metrics.state_dict());
  state.set_part("metrics.train", metrics_.state_dict());
  state.set_part("random", random_to_restore_ ? *random_to_restore_ : random_state(run_.device()));
  if (is_branched_) state.set_integer(std::string("random.") + kIsBranched, 1);
  state.set_part("flags", training_flags_ ? *training_flags_ : flags_.state_dict());
  state.set_part("replay", training_.state_dict());
  return state;
}

// The batch size, the number of ranks or the data may have changed. The epoch then goes on from the
// same sample.
int64_t FitLoop::resumed_batch(const State& progress) const {
  const int64_t batch = progress.integer("batch");
  if (batch > 0 && batch >= progress.integer("epoch_batches")) return plan_.train_batches;
  const int64_t samples = batch * progress.integer("batch_size");
  if (const int64_t again = samples % LoaderAccess::stride(plan_.train); again > 0)
    warn(fmt::format("batches now begin elsewhere, so the last {} samples are trained on again.",
                     again));
  return std::max<int64_t>(
      0, std::min(samples / LoaderAccess::stride(plan_.train), plan_.train_batches - 1));
}

void FitLoop::load_state_dict(const State& state) {
  batch_ = resumed_batch(state.part("progress"));
  total_batches_ = state.integer("progress.total_batches");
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
  const State precision = state.part("precision");
  // An early checkpoint lacks this if its plugin left it out.
  if (precision.contains("windows")) stepper_.load_state_dict(precision);
  run_.precision().load_state_dict(precision);
  optimization_.resume(state.part("optimizer"),
                       status_.epoch + (batch_ >= plan_.train_batches ? 1 : 0),
                       [this](const std::string& name) { return run_.has_listener(name); });
  restore_seed(plan_.train, state.part("loader.train"));
  if (plan_.val) restore_seed(*plan_.val, state.part("loader.val"));
  random_to_restore_ = state.part("random");
  training_flags_ = state.part("flags");
  status_.metrics.set_batches(total_batches_);
  status_.metrics.load_state_dict(state.part("metrics"));
  metrics_.load_state_dict(state.part("metrics.train"));
  // A finished window's row was the first run's to write.
  if (!stepper_.window_is_open()) metrics_.take_step_row();
  training_.load_state_dict(state.part("replay"));
}

}  // namespace fulmen::detail
