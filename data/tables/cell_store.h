#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace fulmen::detail {

/// Rows of numbers, most of them in four bytes. In a large table, a fraction is rounded to float32
/// unless that would blur its column, as it would one of times or of map coordinates.
class CellStore {
  static constexpr size_t kBlockRows = 4096;
  struct Block {
    std::vector<float> cells;
    /// For each column, all of its cells if float32 cannot hold some, or else none.
    std::vector<std::vector<double>> doubles;
  };

 public:
  struct Row {
    double operator[](size_t column) const {
      const std::vector<double>& doubles = block->doubles[column];
      return doubles.empty() ? cells[column] : doubles[index];
    }

    const Block* block;
    size_t index;
    const float* cells;
  };

  int64_t size() const { return static_cast<int64_t>(size_); }
  Row row(size_t index) const {
    const Block& block = blocks_[index / kBlockRows];
    return {&block, index % kBlockRows, &block.cells[index % kBlockRows * ranges_.size()]};
  }
  void append(std::span<const double> row);
  /// Nothing may be appended afterwards.
  void truncate(size_t rows) { size_ = rows; }

 private:
  struct Range {
    double least = INFINITY;
    double most = -INFINITY;
  };

  std::vector<Block> blocks_;
  size_t size_ = 0;
  /// Of each column's cells so far.
  std::vector<Range> ranges_;
};

}  // namespace fulmen::detail
