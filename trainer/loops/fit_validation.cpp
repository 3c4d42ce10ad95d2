#include <fulmen/trainer/loops/fit_validation.h>

namespace fulmen::detail {
namespace {

// A signal waits for a validation that is quicker than this.
constexpr Duration kLongValidation(1);

}  // namespace

bool FitValidation::is_in_this_epoch() const {
  return is_on() &&
         (run_.progress.epoch + 1) % run_.options.check_val_every_n_epoch.value_or(1) == 0;
}

bool FitValidation::is_due() const {
  const Progress& progress = run_.progress;
  if (!is_in_this_epoch()) return false;
  if (const auto* interval = std::get_if<Duration>(&run_.options.val_check_interval))
    return run_.group.any("val_check_interval", Clock::now() - last_end_ >= *interval);
  if (plan_.val_interval == 0) return progress.epoch_is_complete;
  const bool by_epoch = run_.options.check_val_every_n_epoch.has_value();
  return (by_epoch ? progress.batch : progress.total_batches) % plan_.val_interval == 0;
}

void FitValidation::run(const std::function<void()>& before_end) {
  Checkpointer& checkpointer = run_.checkpointer;
  run_.boundary.flush("the start of validation");
  if (!training_.is_inside_window()) checkpointer.stop_if_signalled();
  // With the state safe beforehand, a signal need not wait, and a failure loses nothing.
  const bool may_be_long = run_.group.any("validation", last_duration_ >= kLongValidation) &&
                           checkpointer.saves_last_in(run_.progress.epoch);
  if (may_be_long) checkpointer.save_last();
  // The loader's thread may be waiting for its turn, with the data set's lock held.
  for (const auto& reader : plan_.val) {
    if (reader->dataset() == plan_.train->dataset()) plan_.train->pause();
  }
  const Clock::time_point start = Clock::now();
  if (run_.step.window_is_open()) run_.step.strategy.sync_buffers();
  flags_.hold(flags_.state_dict());
  checkpointer.hold_requests(true);
  const auto leave_if_signalled = [&] {
    if (may_be_long && run_.boundary.signal() != 0 && !training_.is_inside_window())
      checkpointer.interrupt();
  };
  run_.evaluation.validate(plan_.val, {leave_if_signalled, [&] {
                                         before_end();
                                         checkpointer.hold_requests(false);
                                         last_duration_ = Clock::now() - start;
                                       }});
  flags_.release();
  checkpointer.serve_requests();
  last_end_ = Clock::now();
}

}  // namespace fulmen::detail
