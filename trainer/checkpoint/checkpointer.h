#pragma once

#include <fulmen/core/formats/safetensors_file.h>
#include <fulmen/trainer/checkpoint/state_collector.h>

#include <set>

namespace fulmen::detail {

/// Writes a run's checkpoints. Every rank makes the same calls, and rank 0 writes.
class Checkpointer {
 public:
  /// `keeps_last` is `enable_checkpointing`.
  Checkpointer(const StateCollector& collector, RankSync& sync, RunOutput& output, bool keeps_last)
      : collector_(collector), sync_(sync), output_(output), keeps_last_(keeps_last) {}

  void save(const std::filesystem::path& path, bool weights_only);
  /// `checkpoints/last.safetensors`, if the run keeps one.
  std::optional<std::filesystem::path> last_path() const;
  void save_last();
  /// Whether another checkpoint is newer than that one.
  bool last_is_behind() const { return last_is_behind_; }

  /// Later checkpoints hold the newest state, but resume from this one.
  void mark_resume_point();

  /// From here on, the state in memory is not to be trusted, and the other ranks may be gone.
  void note_failure(const std::exception& error);
  bool is_sound() const { return health_ == Health::sound; }

 private:
  State way_to_resume_point(const State& state,
                            const std::function<bool(const std::string&)>& stays) const;
  enum class Health : uint8_t { sound, interrupted, failed };

  State everything() const;
  void write(const std::filesystem::path& path, const State& state);
  void save_after_failure(std::filesystem::path path, bool weights_only);

  const StateCollector& collector_;
  RankSync& sync_;
  RunOutput& output_;
  bool keeps_last_;
  Health health_ = Health::sound;
  bool last_is_behind_ = false;
  std::set<std::filesystem::path> prepared_folders_;
  bool has_resume_point_ = false;
  bool last_is_resume_point_ = false;
  /// On rank 0.
  std::optional<SafetensorsFile> resume_file_;
  std::optional<State> resume_point_;
};

}  // namespace fulmen::detail
