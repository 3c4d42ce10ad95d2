#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace fulmen::detail {

/// Rows of numbers, most of them in four bytes. In a large table, a fraction is rounded to float32
/// unless that would blur its column, as it would one of times or of map coordinates.
class CellStore {
  struct Block {
    std::vector<float> cells;
    /// For each column, all of its cells if float32 cannot hold some, or else none.
    std::vector<std::vector<double>> doubles;
  };

 public:
  struct Row {
    double operator[](size_t column) const {
      const std::vector<double>& doubles = block->doubles[column];
      return doubles.empty() ? block->cells[index * block->doubles.size() + column]
                             : doubles[index];
    }

    const Block* block;
    size_t index;
  };

  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  Row row(int64_t index) const;
  /// What is kept of a cell does not depend on how many rows come at a time.
  void append(std::span<const double> cells, size_t width);

 private:
  struct Range {
    double least = INFINITY;
    double most = -INFINITY;
  };

  std::vector<Block> blocks_;
  std::vector<int64_t> ends_;
  /// Of each column's cells so far.
  std::vector<Range> ranges_;
};

}  // namespace fulmen::detail
