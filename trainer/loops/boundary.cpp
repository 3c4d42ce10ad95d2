#include <fmt/format.h>
#include <fulmen/core/signals.h>
#include <fulmen/trainer/loops/boundary.h>

namespace fulmen::detail {

void Boundary::request(const std::filesystem::path& path, bool weights_only) {
  if (is_halfway_ && !weights_only && checkpointer_.is_sound()) {
    requests_.insert(path);
  } else {
    checkpointer_.save(path, weights_only);
  }
}

void Boundary::stop_if_signalled() {
  if (!must_stop()) return;
  checkpointer_.save_last();
  interrupt();
}

void Boundary::before_closing_hooks() {
  is_halfway_ = false;
  if (const auto start = std::exchange(validation_start_, std::nullopt))
    validation_is_quick_ = Clock::now() - *start < std::chrono::seconds(1);
}

void Boundary::after_closing_hooks() {
  for (const auto& path : std::exchange(requests_, {}))
    checkpointer_.save(path, /*weights_only=*/false);
}

void Boundary::before_validation() {
  sync_.flush("the start of validation");
  stop_if_signalled();
  // With the state safe beforehand, a signal need not wait, and a failure loses nothing.
  saved_before_validation_ =
      sync_.group().any("validation", !validation_is_quick_) && saves_last_in(progress_.epoch);
  if (saved_before_validation_) checkpointer_.save_last();
  validation_start_ = Clock::now();
  is_halfway_ = true;
}

void Boundary::before_validation_batch() {
  if (saved_before_validation_ && must_stop()) interrupt();
}

void Boundary::after_batch(bool has_validated, bool is_last) {
  // After the last batch, the end of the epoch saves.
  if ((has_validated || checkpointer_.last_is_behind()) && !is_last &&
      saves_last_in(progress_.epoch))
    checkpointer_.save_last();
}

void Boundary::after_epoch() {
  stop_if_signalled();
  if (saves_last_in(progress_.epoch - 1)) checkpointer_.save_last();
}

void Boundary::after_fit() const {
  if (sync_.signal() != 0) interrupt();
}

void Boundary::interrupt() const {
  const std::optional<std::filesystem::path> last = checkpointer_.last_path();
  const std::string outcome =
      last ? fmt::format("The state is in {}; to go on, set ckpt_path to last.", last->string())
           : "Nothing was saved, since enable_checkpointing is false.";
  throw Interrupted(sync_.signal(),
                    fmt::format("Stopped by {} at step {}. {}", signal_name(sync_.signal()),
                                progress_.global_step, outcome));
}

}  // namespace fulmen::detail
