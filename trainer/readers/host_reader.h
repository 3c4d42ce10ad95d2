#pragma once

#include <fulmen/distributed/message.h>
#include <fulmen/trainer/readers/batch_reader.h>

namespace fulmen::detail {

/// Hands on the batches that a FitSession is given, one at a time.
class HostReader final : public BatchReader {
 public:
  /// An epoch also ends after `limit` batches.
  HostReader(Group& group, std::optional<int64_t> limit) : group_(group), limit_(limit) {}

  void give(Batch batch, bool ends_epoch) {
    const int64_t own = batch.size();
    int64_t all = 0;
    for (const std::string& message : group_.exchange(
             "FitSession::train", MessageWriter().number(own).number(ends_epoch).bytes())) {
      MessageReader reader(message);
      all += reader.number<int64_t>();
      ends_epoch = reader.number<bool>() || ends_epoch;
    }
    share_ = own > 0 ? static_cast<double>(own) / static_cast<double>(all) : 0;
    given_ = {std::move(batch), 0, own > 0, ends_epoch};
  }

  std::optional<int64_t> size() const override { return limit_; }
  void seek(int64_t /*epoch*/, int64_t position, std::optional<int64_t> /*limit*/) override {
    position_ = position;
  }
  std::optional<BatchItem> next() override {
    given_->index = position_++;
    given_->is_last = given_->is_last || (limit_ && position_ >= *limit_);
    return std::exchange(given_, std::nullopt);
  }
  double share(int64_t begin, int64_t end) const override {
    return share_ / static_cast<double>(end - begin);
  }
  bool is_waiting() const override { return !given_; }

 private:
  Group& group_;
  std::optional<int64_t> limit_;
  std::optional<BatchItem> given_;
  int64_t position_ = 0;
  double share_ = 1;
};

}  // namespace fulmen::detail
