#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/data/split.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {

std::array<std::vector<int64_t>, 3> split_rows(const std::vector<int32_t>& strata,
                                               double val_fraction, double test_fraction,
                                               uint64_t seed) {
  // For each class, the rows that each split is still to get.
  std::vector<std::array<int64_t, 3>> wanted;
  for (const int32_t stratum : strata) {
    if (stratum >= std::ssize(wanted)) wanted.resize(stratum + 1);
    if (stratum >= 0) ++wanted[stratum][0];
  }
  const std::array<double, 3> fractions = {0, val_fraction, test_fraction};
  std::array<int64_t, 3> totals{};
  double seen = 0;
  for (std::array<int64_t, 3>& counts : wanted) {
    seen += static_cast<double>(counts[0]);
    // Rounded over the classes so far, so that many small ones still give the fraction.
    for (const size_t part : {1, 2}) {
      counts[part] = std::clamp<int64_t>(std::llround(seen * fractions[part]) - totals[part], 0,
                                         std::max<int64_t>(counts[0] - 1, 0));
      counts[0] -= counts[part];
      totals[part] += counts[part];
    }
    totals[0] += counts[0];
  }
  warn_if_unused(val_fraction > 0 && totals[1] == 0, "data.val_fraction",
                 "on so few samples: it leaves none to validate on");

  std::array<std::vector<int64_t>, 3> rows;
  for (size_t part = 0; part < rows.size(); ++part) rows[part].reserve(totals[part]);
  // Selection sampling: each row goes to a split with the chance that fills it exactly.
  for (int64_t place = 0, row = 0; row < std::ssize(strata); ++row) {
    if (strata[row] < 0) continue;
    std::array<int64_t, 3>& left = wanted[strata[row]];
    const auto draw = static_cast<int64_t>(mix(seed, place++) % (left[0] + left[1] + left[2]));
    const size_t part = draw < left[2] ? 2 : draw < left[2] + left[1] ? 1 : 0;
    --left[part];
    rows[part].push_back(row);
  }
  return rows;
}

}  // namespace fulmen::detail
