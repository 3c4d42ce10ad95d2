#pragma once

#include <fulmen/data/data_loader.h>
#include <fulmen/plugins/step/error_context.h>
#include <fulmen/trainer/placement.h>
#include <fulmen/trainer/progress.h>

namespace fulmen::detail {

/// A batch, and what it is to its epoch.
struct BatchItem {
  /// The batch as hooks are to see it: without rows, if it is a dummy.
  Batch for_hooks() const;

  Batch batch;
  int64_t index = 0;
  /// False where the last samples do not go round the ranks. The batch is then only a dummy.
  bool has_samples = true;
  bool is_last = false;
  /// As in "sample 17 of train.safetensors", for a row of the batch. Null for a stream.
  std::function<std::string(int64_t)> name_sample;
};

/// Takes a loop through this rank's batches, epoch by epoch. All ranks must call it alike.
class BatchReader {
 public:
  virtual ~BatchReader() = default;

  /// The batches in an epoch, if that is known.
  virtual std::optional<int64_t> size() const = 0;
  /// Goes on at batch `position` of `epoch`, which is cut short after `limit` batches.
  virtual void seek(int64_t epoch, int64_t position, std::optional<int64_t> limit) = 0;
  /// Ends the thread that loads ahead, if there is one. `next` starts another.
  virtual void pause() {}
  /// Nothing at the end of the epoch.
  virtual std::optional<BatchItem> next() = 0;
  /// This rank's samples in the latest batch, as a part of all ranks' in the window of batches from
  /// `begin` to `end - 1`. For a window of several, it may be an estimate.
  virtual double share(int64_t begin, int64_t end) const = 0;

  /// True while the batches have yet to be made, by a program that owns the loop.
  virtual bool is_waiting() const { return false; }
  /// Another pass over the same data, which leaves this one as it is. Null if there can be none.
  virtual std::unique_ptr<BatchReader> clone() const { return nullptr; }
  /// Null unless it reads one.
  virtual const Dataset* dataset() const { return nullptr; }

  /// Adds its entries to a checkpoint, as the reader of `split`.
  virtual void save(State& /*checkpoint*/, const std::string& /*split*/) const {}
  virtual void restore(const State& /*checkpoint*/, const std::string& /*split*/) {}
  /// Moves a training reader's `progress` to where the checkpoint's samples end.
  virtual void find_position(const State& /*checkpoint*/, Progress& /*progress*/) {}
};

struct ReaderOptions {
  /// The `limit_*_batches` option, and its name.
  BatchCount limit = 1.0;
  std::string limit_name;
  /// The same batches in the same order in every epoch.
  bool overfits = false;
  /// The ranks take whole batches in turn, where they would share the samples of each.
  bool whole_batches = false;
};

using Readers = std::vector<std::unique_ptr<BatchReader>>;

/// Makes this rank's readers. Both functions throw OptionError where a limit does not fit the data.
class ReaderFactory {
 public:
  ReaderFactory(const Placement& placement, ErrorContext& errors)
      : placement_(placement), errors_(errors) {}

  std::unique_ptr<BatchReader> make(const DataLoader& loader, const ReaderOptions& options) const;
  /// One for each loader, or none if they have no batch between them.
  Readers make_all(const std::vector<DataLoader>& loaders, const ReaderOptions& options) const;

 private:
  Placement placement_;
  ErrorContext& errors_;
};

}  // namespace fulmen::detail
