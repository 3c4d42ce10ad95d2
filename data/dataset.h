#pragma once

#include <fulmen/data/batch.h>

#include <span>

namespace fulmen {

/// Samples that can be fetched by number.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;

  /// The samples at `rows`, stacked. This may run on the loader's thread, ahead of training, and
  /// with `num_workers` above 1 on several threads at once. Take any randomness from `seed`, which
  /// the run's seed, the epoch and the batch's number fix. LibTorch's global generator gives a
  /// repeatable run too, but then nothing is loaded ahead.
  virtual Batch load(std::span<const int64_t> rows, uint64_t seed) const = 0;

  /// Return true if `load` mixes `seed` with each row's number. All ranks then get the same seed,
  /// and together load what one rank would with their batches joined.
  virtual bool mixes_seed_with_row() const { return false; }

  /// The file or folder that the samples are from, for an error to name.
  virtual std::string source() const { return ""; }
};

/// The rows of tensors that are in memory.
class TensorDataset : public Dataset {
 public:
  /// Throws InputError unless all have the same number of rows.
  explicit TensorDataset(Batch tensors, std::string source = "");

  int64_t size() const override { return tensors_.size(); }
  Batch load(std::span<const int64_t> rows, uint64_t seed) const override;
  std::string source() const override { return source_; }

 private:
  Batch tensors_;
  std::string source_;
};

}  // namespace fulmen
