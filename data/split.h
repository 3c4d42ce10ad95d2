#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

// How samples are dealt to training, validation and test.
namespace fulmen::detail {

/// The numbers index `SplitRows` and `Fractions`.
enum class Split : uint8_t { train, val, test, predict };

/// The rows to train, validate and test on, each in order.
using SplitRows = std::array<std::vector<int64_t>, 3>;
/// The first is not used: training takes what is left.
using Fractions = std::array<double, 3>;

/// The samples of one file or folder.
struct Samples {
  std::filesystem::path source;
  /// Equal for samples that are the same to the model.
  std::vector<uint64_t> fingerprints;
  /// Each one's class, all 0 where there are none, and -1 for one to leave out.
  std::vector<int32_t> strata;
  /// So few different samples are possible that equal ones are no copies of each other.
  bool repeat_by_chance = false;
};

/// Samples in the order of their fingerprints, which puts equal ones next to each other.
struct SortedSample {
  uint64_t fingerprint;
  uint32_t row;
  /// The lowest class among the samples that equal it.
  int32_t stratum;
};
/// Skips the samples that are left out. With `numbers_copies`, each copy gets its own fingerprint.
std::vector<SortedSample> sorted_samples(const Samples& samples, bool numbers_copies);

/// For each class, how many of its `counts` each split is to get. Training keeps at least one.
std::vector<std::array<int64_t, 3>> shares_of(std::span<const int64_t> counts,
                                              const Fractions& fractions);

/// Moves equal samples together from `open` to validation or test, until each class has given what
/// is `wanted` of it. The order follows from the seed and the fingerprints, so not from the order
/// of the rows; without a seed, the last rows come first. `sides` has an entry for each sample.
void hold_out(std::span<const SortedSample> samples, std::vector<std::array<int64_t, 3>> wanted,
              std::optional<uint64_t> seed, Split open, std::span<Split> sides);

/// The split of checkpoints before format 3, which goes by each row's position.
SplitRows split_by_position(const std::vector<int32_t>& strata, const Fractions& fractions,
                            std::optional<uint64_t> seed);

}  // namespace fulmen::detail
