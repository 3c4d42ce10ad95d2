#include <fulmen/trainer/loops/fit_validation.h>

namespace fulmen::detail {

bool FitValidation::is_in_this_epoch() const {
  return is_on() &&
         (progress_.epoch + 1) % plan_.options().check_val_every_n_epoch.value_or(1) == 0;
}

bool FitValidation::is_due() const {
  if (!is_in_this_epoch()) return false;
  if (const auto* interval = std::get_if<Duration>(&plan_.options().val_check_interval))
    return group_.any("val_check_interval", Clock::now() - last_end_ >= *interval);
  if (plan_.val_interval == 0) return progress_.epoch_is_complete;
  const bool by_epoch = plan_.options().check_val_every_n_epoch.has_value();
  return (by_epoch ? progress_.batch : progress_.total_batches) % plan_.val_interval == 0;
}

void FitValidation::run(const std::function<void()>& before_end) {
  boundary_.before_validation();
  // The loader's thread may be waiting for its turn, with the data set's lock held.
  for (const auto& reader : plan_.val) {
    if (reader->dataset() == plan_.train->dataset()) plan_.train->pause();
  }
  if (progress_.has_gradients) strategy_.sync_buffers();
  flags_.hold(flags_.state_dict());
  evaluation_.evaluate(plan_.val, {.before_batch = [this] { boundary_.before_validation_batch(); },
                                   .before_end =
                                       [&] {
                                         before_end();
                                         boundary_.before_closing_hooks();
                                       }});
  flags_.release();
  boundary_.after_closing_hooks();
  last_end_ = Clock::now();
}

}  // namespace fulmen::detail
