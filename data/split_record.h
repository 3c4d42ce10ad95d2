#pragma once

#include <fulmen/core/state.h>
#include <fulmen/data/split.h>

namespace fulmen::detail {

/// The fingerprints of the samples that a model was trained on, and of those that were held out.
class SplitRecord {
 public:
  SplitRecord() = default;
  /// An empty state gives an empty record.
  explicit SplitRecord(const State& state);
  State state() const;

  /// The fingerprints on that side, sorted.
  std::span<const uint64_t> members(Split side) const;
  /// The side of each sample, or `unknown`. A sample that was ever trained on counts as that.
  std::vector<Split> sides_of(std::span<const SortedSample> samples, Split unknown) const;
  /// Adds samples, of which each goes to its entry in `sides`.
  void add(std::span<const SortedSample> samples, std::span<const Split> sides);

  /// The fractions that the split was made with.
  Fractions fractions{};
  /// A fingerprint of the path of the samples that were added last.
  std::string source;
  bool repeat_by_chance = false;
  /// Set while a split by position goes on: a fingerprint of all samples, in their order.
  std::optional<int64_t> sequence;

 private:
  /// Tensors, so that a checkpoint takes them without a copy.
  std::array<at::Tensor, 3> members_;
};

}  // namespace fulmen::detail
