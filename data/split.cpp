#include <fulmen/core/random.h>
#include <fulmen/data/split.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace fulmen::detail {
namespace {

// Fingerprints are spread evenly, so a pass over their first bits leaves little to sort.
std::vector<SortedSample> in_order(const std::vector<uint64_t>& fingerprints,
                                   const std::vector<int32_t>& strata) {
  const auto bits = std::clamp<size_t>(std::bit_width(strata.size() / 8), 1, 16);
  const auto bucket_of = [&](size_t row) { return fingerprints[row] >> (64 - bits); };
  std::vector<size_t> ends((size_t{1} << bits) + 1);
  for (size_t row = 0; row < strata.size(); ++row) ends[bucket_of(row) + 1] += strata[row] >= 0;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<SortedSample> sorted(ends.back());
  for (uint32_t row = 0; row < strata.size(); ++row) {
    if (strata[row] >= 0) sorted[ends[bucket_of(row)]++] = {fingerprints[row], row, strata[row]};
  }
  const auto key = [](const SortedSample& one) { return std::pair(one.fingerprint, one.row); };
  for (size_t begin = 0; const size_t end : ends) {
    std::ranges::sort(std::span(sorted).subspan(begin, end - begin), {}, key);
    begin = end;
  }
  return sorted;
}

// Where the samples that equal the one at `begin` end.
size_t end_of_equals(std::span<const SortedSample> samples, size_t begin) {
  size_t end = begin + 1;
  while (end < samples.size() && samples[end].fingerprint == samples[begin].fingerprint) ++end;
  return end;
}

std::vector<int64_t> counts_of(const auto& strata) {
  std::vector<int64_t> counts;
  for (const int32_t stratum : strata) {
    if (stratum >= std::ssize(counts)) counts.resize(stratum + 1);
    if (stratum >= 0) ++counts[stratum];
  }
  return counts;
}

}  // namespace

std::vector<SortedSample> sorted_samples(const Samples& samples, bool numbers_copies) {
  std::vector<SortedSample> sorted = in_order(samples.fingerprints, samples.strata);
  std::vector<uint64_t> numbered = numbers_copies ? samples.fingerprints : std::vector<uint64_t>();
  for (size_t begin = 0, end = 0; begin < sorted.size(); begin = end) {
    end = end_of_equals(sorted, begin);
    const std::span equals = std::span(sorted).subspan(begin, end - begin);
    const int32_t least = std::ranges::min(equals, {}, &SortedSample::stratum).stratum;
    for (uint64_t copy = 0; SortedSample& one : equals) {
      one.stratum = least;
      if (numbers_copies && copy++ > 0) numbered[one.row] = mix(one.fingerprint, copy);
    }
  }
  return numbers_copies ? in_order(numbered, samples.strata) : std::move(sorted);
}

std::vector<std::array<int64_t, 3>> shares_of(std::span<const int64_t> counts,
                                              const Fractions& fractions) {
  std::vector<std::array<int64_t, 3>> shares;
  std::array<int64_t, 3> totals{};
  double seen = 0;
  for (const int64_t count : counts) {
    std::array<int64_t, 3>& own = shares.emplace_back(std::array<int64_t, 3>{count});
    seen += static_cast<double>(count);
    // Rounded over the classes so far, so that many small ones still give the fraction.
    for (const size_t part : {1, 2}) {
      own[part] = std::clamp<int64_t>(std::llround(seen * fractions[part]) - totals[part], 0,
                                      std::max<int64_t>(own[0] - 1, 0));
      own[0] -= own[part];
      totals[part] += own[part];
    }
  }
  return shares;
}

void hold_out(std::span<const SortedSample> samples, std::vector<std::array<int64_t, 3>> wanted,
              std::optional<uint64_t> seed, Split open, std::span<Split> sides) {
  std::vector<int64_t> left(wanted.size());
  uint64_t rows = 1;
  for (size_t index = 0; index < samples.size(); ++index) {
    left[samples[index].stratum] += sides[index] == open || sides[index] == Split::train;
    rows = std::max<uint64_t>(rows, samples[index].row + 1);
  }
  const auto draw_of = [&](const SortedSample& first) {
    return seed ? mix(*seed, first.fingerprint) : ~(first.row * (UINT64_MAX / rows));
  };
  const std::vector<std::array<int64_t, 3>> at_first = wanted;
  const auto wants_more = [](const auto& own) { return own[1] > 0 || own[2] > 0; };
  // A sixteenth of the draws at a time, since most need never be sorted.
  for (uint64_t slice = 0; slice < 16 && std::ranges::any_of(wanted, wants_more); ++slice) {
    std::vector<std::pair<uint64_t, size_t>> drawn;
    for (size_t begin = 0; begin < samples.size(); begin = end_of_equals(samples, begin)) {
      const uint64_t draw = draw_of(samples[begin]);
      if (draw >> 60U == slice && sides[begin] == open) drawn.emplace_back(draw, begin);
    }
    std::ranges::sort(drawn);
    for (const auto& [draw, begin] : drawn) {
      const auto size = static_cast<int64_t>(end_of_equals(samples, begin) - begin);
      const int32_t stratum = samples[begin].stratum;
      for (const size_t part : {2, 1}) {
        int64_t& more = wanted[stratum][part];
        // An oversampled class has only large groups, and is better scored on one than on none.
        const bool is_first = more == at_first[stratum][part];
        const bool fits = size <= more + 1 || (is_first && 4 * size <= left[stratum]);
        if (more <= 0 || !fits || size >= left[stratum]) continue;
        std::ranges::fill(sides.subspan(begin, size), static_cast<Split>(part));
        more -= size;
        left[stratum] -= size;
        break;
      }
    }
  }
}

SplitRows split_by_position(const std::vector<int32_t>& strata, const Fractions& fractions,
                            std::optional<uint64_t> seed) {
  std::vector<std::array<int64_t, 3>> wanted = shares_of(counts_of(strata), fractions);
  SplitRows rows;
  // Selection sampling: each row goes to a split with the chance that fills it exactly.
  for (int64_t place = 0, row = 0; row < std::ssize(strata); ++row) {
    if (strata[row] < 0) continue;
    std::array<int64_t, 3>& left = wanted[strata[row]];
    const int64_t all = left[0] + left[1] + left[2];
    const int64_t draw = seed ? static_cast<int64_t>(mix(*seed, place++) % all) : all - 1;
    const size_t part = draw < left[2] ? 2 : draw < left[2] + left[1] ? 1 : 0;
    --left[part];
    rows[part].push_back(row);
  }
  return rows;
}

}  // namespace fulmen::detail
