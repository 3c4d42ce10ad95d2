#pragma once

#include <fulmen/trainer/checkpoint/checkpointer.h>

namespace fulmen::detail {

/// Decides when a fit saves, and when a signal ends it. The loops only say where they are.
class Boundary {
 public:
  Boundary(Checkpointer& checkpointer, RankSync& sync, const Progress& progress,
           int64_t save_last_every_n_epochs)
      : checkpointer_(checkpointer),
        sync_(sync),
        progress_(progress),
        save_last_every_(save_last_every_n_epochs) {}

  /// As `Context::save_checkpoint`. Half a batch or half a validation cannot be resumed, so the
  /// whole state is then written once the hooks that end it have returned.
  void request(const std::filesystem::path& path, bool weights_only);

  void before_batch() { stop_if_signalled(); }
  void in_batch() { is_halfway_ = true; }
  /// The batch or the validation is done, and the hooks that end it come next.
  void before_closing_hooks();
  void after_closing_hooks();

  void before_validation();
  void before_validation_batch();
  /// After the batch and any validation. `is_last` of the epoch or of the fit.
  void after_batch(bool has_validated, bool is_last);
  /// `progress` is at the next epoch by now, and the fit goes on.
  void after_epoch();

  /// The fit is ending, and does things from here on that a longer one would not do now.
  void before_ending() { checkpointer_.mark_resume_point(); }
  void before_fit_end() { checkpointer_.save_last(); }
  void after_fit() const;

 private:
  using Clock = std::chrono::steady_clock;

  bool saves_last_in(int64_t epoch) const {
    return save_last_every_ > 0 && (epoch + 1) % save_last_every_ == 0;
  }
  /// A signal waits for the end of the window.
  bool must_stop() const { return sync_.signal() != 0 && !progress_.is_inside_window; }
  void stop_if_signalled();
  [[noreturn]] void interrupt() const;

  Checkpointer& checkpointer_;
  RankSync& sync_;
  const Progress& progress_;
  int64_t save_last_every_;
  bool is_halfway_ = false;
  std::set<std::filesystem::path> requests_;
  std::optional<Clock::time_point> validation_start_;
  bool validation_is_quick_ = false;
  bool saved_before_validation_ = false;
};

}  // namespace fulmen::detail
