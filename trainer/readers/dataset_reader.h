#pragma once

#include <fulmen/trainer/readers/batch_reader.h>

namespace fulmen::detail {

/// Reads a data set whose samples can be fetched by number. Its position follows from the progress,
/// so only the seed is saved.
class DatasetReader final : public BatchReader {
 public:
  DatasetReader(const DataLoader& loader, const ReaderOptions& options, const Placement& placement,
                ErrorContext& errors);

  std::optional<int64_t> size() const override { return size_; }
  void seek(int64_t epoch, int64_t position, std::optional<int64_t> limit) override;
  void pause() override { loader_.seek(epoch_, position_, end_); }
  std::optional<BatchItem> next() override;
  double share(int64_t begin, int64_t end) const override;

  std::unique_ptr<BatchReader> clone() const override {
    return std::make_unique<DatasetReader>(*this);
  }
  const Dataset* dataset() const override { return loader_.dataset().get(); }

  void save(State& checkpoint, const std::string& split) const override;
  void restore(const State& checkpoint, const std::string& split) override;
  void find_position(const State& checkpoint, Progress& progress) override;

 private:
  DataLoader loader_;
  ErrorContext* errors_;
  bool overfits_;
  int64_t size_ = 0;
  /// This rank's first batch, and the distance to its next.
  int64_t first_ = 0;
  int64_t spacing_ = 1;
  int64_t epoch_ = 0;
  int64_t position_ = 0;
  int64_t end_ = 0;
};

}  // namespace fulmen::detail
