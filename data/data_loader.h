#pragma once

#include <fulmen/core/error.h>
#include <fulmen/core/schema.h>
#include <fulmen/data/batch_stream.h>
#include <fulmen/data/dataset.h>

#include <memory>

namespace fulmen {

namespace detail {
class Prefetcher;
struct LoaderAccess;

/// Whom a loader's batches are for. Of each `size` batches' worth of samples, rank r gets numbers
/// r, r + size, ...
struct Feed {
  int64_t rank = 0;
  int64_t size = 1;
  c10::Device device = c10::kCPU;
};
}  // namespace detail

struct DataLoaderOptions {
  int64_t batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  /// Batches for each worker to load ahead. With 0, each is loaded when it is asked for, as small
  /// batches of tensors always are.
  int64_t prefetch = 2;
  /// Unset, it is the seed of `seed_everything`.
  std::optional<uint64_t> seed;
  /// Threads that load batches side by side. 0, as in PyTorch's default, has one.
  int64_t num_workers = 0;

  /// Lists all but `seed`, so that a data module can offer them as its own options.
  void describe(Schema& schema);
};

/// Cuts a data set into batches. A batch depends only on the seed, the epoch and its number, so
/// those three are the loader's whole state.
class DataLoader : public Stateful {
 public:
  using Options = DataLoaderOptions;

  explicit DataLoader(std::shared_ptr<const Dataset> dataset, const Options& options = {});
  /// A loader over the rows of tensors.
  explicit DataLoader(Batch tensors, const Options& options = {});
  /// A loader that hands on a stream's batches. Its copies share the stream.
  template <std::derived_from<BatchStream> Stream>
  explicit DataLoader(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {
    if (!stream_) throw Error("a DataLoader was given a null stream.");
  }
  /// The copy stands at the same position, and moves on by itself.
  DataLoader(const DataLoader& other);
  DataLoader& operator=(const DataLoader& other);
  ~DataLoader() override;

  /// Batches in an epoch, or -1 for a stream that does not know.
  int64_t size() const;
  const Options& options() const { return options_; }
  // One of these two is null.
  const std::shared_ptr<const Dataset>& dataset() const { return dataset_; }
  const std::shared_ptr<BatchStream>& stream() const { return stream_; }

  /// Moves to batch `position` of `epoch`, which is to end after `limit` batches at most.
  void seek(int64_t epoch, int64_t position = 0, std::optional<int64_t> limit = std::nullopt);
  /// The next batch, or nothing at the epoch's end.
  std::optional<Batch> next();

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  friend struct detail::LoaderAccess;

  /// The samples that all ranks together take in one batch.
  int64_t stride() const;
  /// Samples in the batches from `begin` to `end - 1`.
  int64_t samples_in(int64_t begin, int64_t end) const;
  int64_t own_samples_in(int64_t index) const;
  /// Gives the number of the sample in each row of a batch.
  auto sample_order(int64_t index) const;
  /// The arguments of `Dataset::load` for a batch.
  std::pair<std::vector<int64_t>, uint64_t> rows_and_seed(int64_t index) const;
  Batch load(int64_t index) const;
  bool wants_thread() const;
  /// Call it while handling what the next batch's load has thrown.
  [[noreturn]] void rethrow_with_sample(const std::exception& error) const;

  std::shared_ptr<const Dataset> dataset_;
  std::shared_ptr<BatchStream> stream_;
  Options options_;
  detail::Feed feed_;
  uint64_t seed_ = 0;
  int64_t samples_ = 0;
  int64_t epoch_ = 0;
  int64_t position_ = 0;
  int64_t end_ = std::numeric_limits<int64_t>::max();
  /// How many loads in a row have been slow.
  int slow_loads_ = 0;
  // Last, so that its threads end before what they read.
  std::shared_ptr<detail::Prefetcher> prefetcher_;
};

/// What the trainer does with a loader, beyond what users may.
struct detail::LoaderAccess {
  /// From here on, `size` and `samples_in` count for all ranks together.
  static void feed(DataLoader& loader, const Feed& feed);
  static int64_t stride(const DataLoader& loader) { return loader.stride(); }
  static int64_t samples_in(const DataLoader& loader, int64_t begin, int64_t end) {
    return loader.samples_in(begin, end);
  }
  /// This rank's, in one batch. Where the last samples do not go round that is 0, and the loader
  /// gives a stand-in: rank 0's sample.
  static int64_t own_samples_in(const DataLoader& loader, int64_t index) {
    return loader.own_samples_in(index);
  }
  /// Names the sample in a row of this epoch's batch `index`. It outlives the loader.
  static std::function<std::string(int64_t)> sample_names(const DataLoader& loader, int64_t index);
};

}  // namespace fulmen
