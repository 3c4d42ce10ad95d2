#pragma once

#include <fulmen/core/state.h>
#include <fulmen/trainer/checkpoint/settings.h>

#include <set>

namespace fulmen::detail {

class Run;

/// Gathers a run's state into checkpoints, at moments from which it can be resumed.
class Checkpointer {
 public:
  explicit Checkpointer(Run& run) : run_(run) {}

  /// Everything of the user's that has state, by its name in a checkpoint.
  std::vector<std::pair<std::string, Stateful*>> stateful_parts() const;
  Settings settings() const;

  void save(const std::filesystem::path& path, bool weights_only);
  /// Writes `checkpoints/last.safetensors`, unless checkpointing is off.
  void save_last();
  /// Whether `save_last_every_n_epochs` allows that in this epoch.
  bool saves_last_in(int64_t epoch) const;
  /// Whether another checkpoint is newer than that one.
  bool last_is_behind() const { return last_is_behind_; }

  /// Half a batch or half a validation cannot be resumed, so meanwhile a request has to wait.
  void hold_requests(bool hold) { holds_requests_ = hold; }
  void serve_requests();

  /// The fit is ending, and calls hooks from here on that a longer one would not call now. Later
  /// checkpoints hold the newest state, but resume from this one.
  void mark_resume_point();

  /// If a signal has come, it saves and throws Interrupted. Call it between windows.
  void stop_if_signalled();
  /// The same for a state that is saved already.
  [[noreturn]] void interrupt();

  /// From here on, the state in memory is not to be trusted.
  void note_failure(const std::exception& error);
  bool is_sound() const { return health_ == Health::sound; }

 private:
  enum class Health : uint8_t { sound, interrupted, failed };

  State state_of(const Stateful& owner) const;
  State weights(bool for_resuming) const;
  /// The parts that belong to the callbacks that save.
  std::vector<std::string> savers() const;
  /// The entries of this rank's state that may differ from another's.
  State share_of_rank(const State& all) const;
  /// All ranks must call it, and only rank 0's result is whole.
  State everything() const;
  void write(const std::filesystem::path& path, const State& state);
  void save_after_failure(std::filesystem::path path);

  Run& run_;
  Health health_ = Health::sound;
  bool last_is_behind_ = false;
  bool holds_requests_ = false;
  std::set<std::filesystem::path> requests_;
  std::set<std::filesystem::path> prepared_folders_;
  bool has_resume_point_ = false;
  bool last_is_resume_point_ = false;
  /// On rank 0.
  std::optional<State> resume_point_;
};

}  // namespace fulmen::detail
