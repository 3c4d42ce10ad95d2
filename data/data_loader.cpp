#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/data_loader.h>
#include <fulmen/data/permutation.h>
#include <fulmen/data/prefetcher.h>
#include <fulmen/data/subset.h>

namespace fulmen {
namespace {

// A quicker load costs less than waking a thread, which also takes a core from the step.
constexpr std::chrono::microseconds kSlowLoad(250);
constexpr int kSlowLoadsForAThread = 3;

int64_t samples_of(const Dataset* dataset) {
  if (dataset == nullptr) throw Error("a DataLoader was given a null data set.");
  return dataset->size();
}

// Names the sample that fails, by loading the batch's samples one at a time.
std::string failing_sample(const Dataset& dataset, std::span<const int64_t> rows, uint64_t seed) {
  for (const int64_t& row : rows) {
    try {
      if (rows.size() > 1) dataset.load({&row, 1}, seed);
    } catch (const std::exception&) {
      return fmt::format("sample {}", row);
    }
  }
  constexpr size_t kMostNamed = 64;
  return fmt::format("{} {}{}", rows.size() == 1 ? "sample" : "the batch of samples",
                     fmt::join(rows.first(std::min(rows.size(), kMostNamed)), ", "),
                     rows.size() > kMostNamed ? " and more" : "");
}

}  // namespace

void DataLoaderOptions::describe(Schema& schema) {
  schema.field("batch_size", batch_size, "Samples in a batch").min(1);
  schema.field("shuffle", shuffle, "Train on the samples in a new order each epoch");
  schema.field("drop_last", drop_last, "Leave out a short last batch in training");
  schema.field("num_workers", num_workers, "Threads that load batches side by side; 0 is one too")
      .min(0)
      .max(1024);
  schema.field("prefetch", prefetch, "Batches for each worker to load ahead; 0 uses no thread")
      .min(0);
  for (const char* name : {"pin_memory", "persistent_workers"}) schema.without_effect(name);
}

DataLoader::DataLoader(std::shared_ptr<const Dataset> dataset, const Options& options)
    : dataset_(std::move(dataset)),
      options_(checked(options, "DataLoader")),
      seed_(options.seed.value_or(detail::global_seed())),
      samples_(samples_of(dataset_.get())),
      end_(size()) {
  detail::warn_if_unused(options_.num_workers > 0 && options_.prefetch == 0, "num_workers",
                         "while prefetch is 0");
}

DataLoader::DataLoader(Batch tensors, const Options& options)
    : DataLoader(std::make_shared<TensorDataset>(std::move(tensors)), options) {}

DataLoader::DataLoader(const DataLoader& other) : Stateful(other) { *this = other; }

DataLoader& DataLoader::operator=(const DataLoader& other) {
  if (this == &other) return *this;
  prefetcher_.reset();
  dataset_ = other.dataset_;
  stream_ = other.stream_;
  options_ = other.options_;
  feed_ = other.feed_;
  seed_ = other.seed_;
  samples_ = other.samples_;
  epoch_ = other.epoch_;
  position_ = other.position_;
  end_ = other.end_;
  return *this;
}

DataLoader::~DataLoader() = default;

void detail::LoaderAccess::feed(DataLoader& loader, const Feed& feed) {
  loader.prefetcher_.reset();
  loader.feed_ = feed;
  loader.seek(loader.epoch_, loader.position_);
}

int64_t DataLoader::stride() const {
  // A batch size may be as large as its type, to mean everything.
  return std::min(options_.batch_size, std::numeric_limits<int64_t>::max() / feed_.size) *
         feed_.size;
}

int64_t DataLoader::own_samples_in(int64_t index) const {
  return (samples_in(index, index + 1) + feed_.size - 1 - feed_.rank) / feed_.size;
}

int64_t DataLoader::size() const {
  if (stream_) return stream_->size().value_or(-1);
  const bool short_batch = !options_.drop_last && samples_ % stride() != 0;
  return samples_ / stride() + (short_batch ? 1 : 0);
}

int64_t DataLoader::samples_in(int64_t begin, int64_t end) const {
  return std::min(samples_, end * stride()) - begin * stride();
}

void DataLoader::seek(int64_t epoch, int64_t position, std::optional<int64_t> limit) {
  if (position < 0) throw Error("DataLoader::seek: the position must be 0 or more.");
  prefetcher_.reset();
  epoch_ = epoch;
  position_ = position;
  end_ = limit.value_or(std::numeric_limits<int64_t>::max());
  if (!stream_) {
    end_ = std::min(size(), end_);
    return;
  }
  stream_->reset(epoch);
  for (int64_t passed = 0; passed < position && stream_->next();) ++passed;
}

auto DataLoader::sample_order(int64_t index) const {
  const detail::Permutation order(samples_, detail::mix(detail::mix(seed_, epoch_), 0));
  const int64_t first = index * stride() + (own_samples_in(index) > 0 ? feed_.rank : 0);
  return [order, first, step = feed_.size, shuffles = options_.shuffle](int64_t row) {
    return shuffles ? order[first + row * step] : first + row * step;
  };
}

std::function<std::string(int64_t)> detail::LoaderAccess::sample_names(const DataLoader& loader,
                                                                       int64_t index) {
  return [order = loader.sample_order(index), dataset = loader.dataset(),
          count = loader.own_samples_in(index)](int64_t row) -> std::string {
    // A data set may make several rows of one sample.
    if (row >= count) return "";
    const auto* part = dynamic_cast<const Subset*>(dataset.get());
    const std::string source = dataset->source();
    return fmt::format("sample {} of {}",
                       part != nullptr ? part->row_in_whole(order(row)) : order(row),
                       source.empty() ? "the data" : source);
  };
}

std::pair<std::vector<int64_t>, uint64_t> DataLoader::rows_and_seed(int64_t index) const {
  const uint64_t epoch_seed = detail::mix(seed_, epoch_);
  const auto order = sample_order(index);
  std::vector<int64_t> rows(std::max<int64_t>(own_samples_in(index), 1));
  for (int64_t row = 0; row < std::ssize(rows); ++row) rows[row] = order(row);
  const int64_t number = dataset_->mixes_seed_with_row() ? index : index * feed_.size + feed_.rank;
  return {std::move(rows), detail::mix(epoch_seed, number + 1)};
}

Batch DataLoader::load(int64_t index) const {
  const auto [rows, seed] = rows_and_seed(index);
  return detail::transformed(dataset_->load(rows, seed),
                             [&](const std::string& /*name*/, const at::Tensor& tensor) {
                               return detail::pinned_for(tensor, feed_.device);
                             });
}

// Timing decides only for a TensorDataset, which just copies. A data set that computes could give
// other bits on the loader's one thread, and runs would then not repeat.
bool DataLoader::wants_thread() const {
  const Dataset& source = *dataset_;
  return typeid(source) != typeid(TensorDataset) || slow_loads_ >= kSlowLoadsForAThread;
}

void DataLoader::rethrow_with_sample(const std::exception& error) const {
  const auto [rows, seed] = rows_and_seed(position_);
  const std::string source = dataset_->source();
  const std::string message =
      fmt::format("could not load {}{}", failing_sample(*dataset_, rows, seed),
                  source.empty() ? "" : " of " + source);
  // A program that asks for no workers can still catch its own type of exception.
  if (options_.num_workers == 0 || dynamic_cast<const OptionError*>(&error) != nullptr) {
    note(detail::printable("The loader " + message + "."));
    throw;
  }
  const std::string text = fmt::format("a worker {}: {}", message, detail::message_of(error));
  if (dynamic_cast<const InputError*>(&error) != nullptr) std::throw_with_nested(InputError(text));
  std::throw_with_nested(Error(text));
}

std::optional<Batch> DataLoader::next() {
  if (position_ >= end_) return std::nullopt;
  if (stream_) {
    ++position_;
    return stream_->next();
  }
  if (!prefetcher_ && options_.prefetch > 0 && wants_thread()) {
    prefetcher_ = std::make_shared<detail::Prefetcher>(
        [this](int64_t index) { return load(index); },
        detail::Prefetcher::Plan{position_, end_, std::max<int64_t>(options_.num_workers, 1),
                                 options_.prefetch});
  }
  const auto start = std::chrono::steady_clock::now();
  Batch batch;
  try {
    batch = prefetcher_ ? prefetcher_->take() : load(position_);
  } catch (const std::exception& error) {
    prefetcher_.reset();
    rethrow_with_sample(error);
  }
  if (!prefetcher_)
    slow_loads_ = std::chrono::steady_clock::now() - start > kSlowLoad ? slow_loads_ + 1 : 0;
  ++position_;
  return batch;
}

State DataLoader::state_dict() const {
  State state;
  state.set_integer("seed", static_cast<int64_t>(seed_));
  state.set_integer("epoch", epoch_);
  state.set_integer("position", position_);
  return state;
}

void DataLoader::load_state_dict(const State& state) {
  seek(state.integer("epoch"), state.integer("position"));
  seed_ = static_cast<uint64_t>(state.integer("seed"));
}

}  // namespace fulmen
