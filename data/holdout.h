#pragma once

#include <fulmen/data/split_record.h>

#include <functional>

namespace fulmen::detail {

struct HoldoutOptions {
  Fractions fractions{};
  /// Unset, it is the checkpoint's, or else the seed of `seed_everything`.
  std::optional<int64_t> seed;
  /// The last samples are held out, and no seed is used.
  bool from_end = false;
  bool allow_overlap = false;
};

/// Splits samples so that no score has one that the model was trained on, whatever has happened to
/// the files and the options since. Its state is the record of what that was.
class Holdout : public Stateful {
 public:
  /// Whether the checkpoint's state fits these training rows. See `split`.
  using FitsCheckpoint = std::function<bool(const std::vector<int64_t>&, const State&)>;

  explicit Holdout(const HoldoutOptions& options) : options_(options) {}

  /// Throws OptionError if a share cannot be had without training samples. A checkpoint from
  /// before format 3 has no record, so its split is made again, and checked by `fits`: by default,
  /// by the number of rows.
  SplitRows split(const Samples& samples, const FitsCheckpoint& fits = {});
  /// Enters the latest split in the record.
  void begin_training() { record_ = next_record_; }
  /// The rows to score of a file that the user has named as `option`.
  std::vector<int64_t> rows_to_score(const Samples& samples, const std::string& option) const;

  State state_dict() const override;
  /// Takes a data module's whole state.
  void load_state_dict(const State& state) override;

 private:
  /// Makes an old checkpoint's split again, and records it. Returns it if it still applies.
  std::optional<SplitRows> resume_split_by_position(const Samples& samples,
                                                    std::span<const SortedSample> sorted,
                                                    const FitsCheckpoint& fits);
  std::vector<Split> deal(const Samples& samples, std::span<const SortedSample> sorted) const;

  HoldoutOptions options_;
  std::optional<uint64_t> seed_;
  SplitRecord record_;
  SplitRecord next_record_;
  /// The state of a checkpoint without a record, until its split has been made again.
  std::optional<State> released_;
};

/// Whether the checkpoint was trained on this many samples. True if it does not say.
bool had_samples(const State& state, size_t count);

}  // namespace fulmen::detail
