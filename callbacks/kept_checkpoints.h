#pragma once

#include <fulmen/core/state.h>

#include <deque>
#include <filesystem>

namespace fulmen::detail {

/// The files that a ModelCheckpoint keeps, best first.
class KeptCheckpoints : public Stateful {
 public:
  struct File {
    std::filesystem::path path;
    double score;
    /// Empty if it is not known.
    std::string checksum;

    /// Whether the path still leads to the file that was written there. Another run that shares the
    /// folder may have taken the name since.
    bool is_intact() const;
  };

  /// A `limit` of -1 keeps all. Only the best few are then remembered, or each checkpoint would
  /// hold a longer list than the last.
  KeptCheckpoints(int64_t limit, bool higher_is_better)
      : limit_(limit), sign_(higher_is_better ? 1 : -1) {}

  const File* best() const { return files_.empty() ? nullptr : &files_.front(); }
  bool contains(const std::filesystem::path& path) const;
  void clear() { files_.clear(); }

  /// Whether a file with this score would be kept. NaN is the worst score.
  bool admits(double score) const;
  /// Forgets the worst files until there is room for one more, and returns them, the worst first.
  std::vector<File> make_room();
  void add(const std::filesystem::path& path, double score);
  /// Records the file's checksum. Call it once the file has been written.
  void note_checksum(const std::filesystem::path& path);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  ptrdiff_t rank_of(double score) const;

  int64_t limit_;
  double sign_;
  std::deque<File> files_;
};

}  // namespace fulmen::detail
