#include <fulmen/tables/cell_store.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// Rounding so few would save nothing worth having.
constexpr size_t kUnroundedCells = size_t{1} << 20U;
// As a share of the distance between a column's least and greatest cells.
constexpr double kMostRoundingError = 1e-6;

}  // namespace

CellStore::Row CellStore::row(int64_t index) const {
  const size_t block = std::ranges::upper_bound(ends_, index) - ends_.begin();
  return {&blocks_[block], static_cast<size_t>(index - (block == 0 ? 0 : ends_[block - 1]))};
}

void CellStore::append(std::span<const double> cells, size_t width) {
  const size_t rows = cells.size() / width;
  if (rows == 0) return;
  const size_t cells_before = size() * width;
  ends_.push_back(size() + static_cast<int64_t>(rows));
  ranges_.resize(width);
  Block& block = blocks_.emplace_back(std::vector<float>(cells.begin(), cells.end()),
                                      std::vector<std::vector<double>>(width));
  for (size_t column = 0; column < width; ++column) {
    auto [least, most] = ranges_[column];
    std::vector<double>& doubles = block.doubles[column];
    for (size_t row = 0, place = column; row < rows; ++row, place += width) {
      const double cell = cells[place];
      least = std::min(least, cell);
      most = std::max(most, cell);
      const double error = std::abs(cell - block.cells[place]);
      // A code or a line number is off by 1 or more, if at all.
      const bool must_be_exact = error > kMostRoundingError * (most - least) || error >= 1 ||
                                 cells_before + place < kUnroundedCells;
      if (!must_be_exact || error == 0 || std::isnan(cell)) continue;
      for (size_t other = doubles.size(); other < rows; ++other)
        doubles.push_back(block.cells[other * width + column]);
      doubles[row] = cell;
    }
    doubles.shrink_to_fit();
    ranges_[column] = {least, most};
  }
}

}  // namespace fulmen::detail
