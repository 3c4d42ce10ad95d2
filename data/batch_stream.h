#pragma once

#include <fulmen/core/state.h>
#include <fulmen/data/batch.h>

#include <optional>

namespace fulmen {

/// Batches that come one after another, and cannot be fetched by number: from a pipe, a simulation,
/// or more files than can be counted. Give one to a DataLoader.
///
/// For an exact resume, override `state_dict` and `load_state_dict` to hold the position. Without
/// them, a resumed run reads the epoch again up to where it was.
class BatchStream : public Stateful {
 public:
  /// The next batch, or nothing at the end of an epoch. A stream need never end. The trainer reads
  /// one batch ahead, to know which is an epoch's last.
  virtual std::optional<Batch> next() = 0;

  /// Called before the first batch of each epoch. Every evaluation is epoch 0.
  virtual void reset(int64_t /*epoch*/) {}

  /// The batches in an epoch, if that is known. After `shard` has returned true, this rank's.
  virtual std::optional<int64_t> size() const { return std::nullopt; }

  /// Called first, in a job of several ranks. Return true if the stream is going to give only that
  /// rank's batches. By default every rank reads all batches, and keeps each `world_size`th.
  virtual bool shard(int64_t /*rank*/, int64_t /*world_size*/) { return false; }
};

}  // namespace fulmen
