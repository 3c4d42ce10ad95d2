#pragma once

#include <fulmen/data/dataset.h>

namespace fulmen::detail {

class Subset : public Dataset {
 public:
  Subset(std::shared_ptr<const Dataset> whole, std::vector<int64_t> rows)
      : whole_(std::move(whole)), rows_(std::move(rows)) {}

  int64_t size() const override { return std::ssize(rows_); }
  std::string source() const override { return whole_->source(); }
  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    std::vector<int64_t> in_whole(rows.size());
    std::ranges::transform(rows, in_whole.begin(), [&](int64_t row) { return rows_.at(row); });
    return whole_->load(in_whole, seed);
  }
  int64_t row_in_whole(int64_t row) const { return rows_.at(row); }

 private:
  std::shared_ptr<const Dataset> whole_;
  std::vector<int64_t> rows_;
};

/// `rows` are in order, and each is there once.
inline std::shared_ptr<const Dataset> subset_of(std::shared_ptr<const Dataset> whole,
                                                std::vector<int64_t> rows) {
  if (std::ssize(rows) == whole->size()) return whole;
  return std::make_shared<Subset>(std::move(whole), std::move(rows));
}

}  // namespace fulmen::detail
