#pragma once

#include <fulmen/trainer/readers/batch_reader.h>

#include <deque>

namespace fulmen::detail {

/// Reads a BatchStream, one batch ahead, since the last batch of an epoch must be known as that.
/// Ranks go on until none has a batch left.
class StreamReader final : public BatchReader {
 public:
  StreamReader(std::shared_ptr<BatchStream> stream, const ReaderOptions& options, Group& group,
               ErrorContext& errors);

  std::optional<int64_t> size() const override { return size_; }
  void seek(int64_t epoch, int64_t position, std::optional<int64_t> limit) override;
  std::optional<BatchItem> next() override;
  double share(int64_t begin, int64_t end) const override {
    return share_ / static_cast<double>(end - begin);
  }

  void save(State& checkpoint, const std::string& split) const override;
  void find_position(const State& checkpoint, Progress& progress) override;

 private:
  void start_epoch(int64_t epoch);
  std::optional<Batch> read();
  /// Fills `ahead_` for the next batch of every rank, and `rows_` with their sizes.
  void read_ahead();

  std::shared_ptr<BatchStream> stream_;
  Group& group_;
  ErrorContext& errors_;
  bool overfits_;
  bool is_sharded_ = false;
  /// How many of the stream's batches make one for each rank, and which of those is this rank's.
  size_t round_ = 1;
  size_t turn_ = 0;
  std::optional<int64_t> size_;

  int64_t position_ = 0;
  int64_t end_ = 0;
  /// Taken from the stream in this epoch.
  int64_t taken_ = 0;
  bool has_ended_ = false;
  std::deque<Batch> ahead_;
  /// This rank's rows in the next batch, and all ranks'. Unset until they have been read.
  std::optional<std::pair<int64_t, int64_t>> rows_;
  Batch stand_in_;
  double share_ = 1;
};

}  // namespace fulmen::detail
