#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/distributed/message.h>
#include <fulmen/trainer/readers/dataset_reader.h>

namespace fulmen::detail {
namespace {

DataLoader without_shuffle(const DataLoader& loader) {
  DataLoaderOptions options = loader.options();
  options.shuffle = false;
  return DataLoader(loader.dataset(), options);
}

void set_seed(DataLoader& loader, int64_t seed) {
  State state = loader.state_dict();
  state.set_integer("seed", seed);
  loader.load_state_dict(state);
}

// Rank 0's, once it is clear that the ranks have the same data.
int64_t common_seed(const DataLoader& loader, Group& group) {
  MessageWriter own;
  own.number(loader.state_dict().integer("seed"));
  own.number(loader.dataset()->size()).number(loader.options().batch_size);
  const std::vector<std::string> all = group.exchange("a data loader", own.bytes());
  int64_t seed = 0;
  for (size_t rank = all.size(); rank-- > 0;) {
    MessageReader reader(all[rank]);
    seed = reader.number<int64_t>();
    const auto samples = reader.number<int64_t>();
    const auto batch_size = reader.number<int64_t>();
    if (samples == loader.dataset()->size() && batch_size == loader.options().batch_size) continue;
    throw OptionError(
        "data",
        fmt::format("has {} samples in batches of {} on rank {}, but {} in batches of {} on "
                    "rank {}. Give every rank the whole data set; fulmen shares it out.",
                    loader.dataset()->size(), loader.options().batch_size, group.rank(), samples,
                    batch_size, rank));
  }
  return seed;
}

}  // namespace

DatasetReader::DatasetReader(const DataLoader& loader, const ReaderOptions& options,
                             const Placement& placement, ErrorContext& errors)
    : loader_(options.overfits ? without_shuffle(loader) : loader),
      errors_(&errors),
      overfits_(options.overfits) {
  Group& group = *placement.group;
  set_seed(loader_, common_seed(loader_, group));
  if (options.whole_batches) {
    first_ = group.rank();
    spacing_ = group.size();
  } else {
    LoaderAccess::feed(loader_, {group.rank(), group.size(), placement.device});
  }
  size_ = limited_batches(options.limit, loader_.size(), options.limit_name);
}

void DatasetReader::seek(int64_t epoch, int64_t position, std::optional<int64_t> limit) {
  position_ = position + first_;
  epoch_ = overfits_ ? 0 : epoch;
  end_ = std::min(size_, limit.value_or(size_));
  loader_.seek(epoch_, position_, end_);
}

std::optional<BatchItem> DatasetReader::next() {
  if (position_ >= end_) return std::nullopt;
  const int64_t index = std::exchange(position_, position_ + spacing_);
  if (spacing_ > 1) loader_.seek(epoch_, index, index + 1);
  return BatchItem{errors_->run(*loader_.dataset(), "load", [&] { return loader_.next(); }).value(),
                   index, LoaderAccess::own_samples_in(loader_, index) > 0, position_ >= end_,
                   LoaderAccess::sample_names(loader_, index)};
}

double DatasetReader::share(int64_t begin, int64_t end) const {
  return static_cast<double>(LoaderAccess::own_samples_in(loader_, position_ - 1)) /
         static_cast<double>(LoaderAccess::samples_in(loader_, begin, std::min(end, size_)));
}

void DatasetReader::save(State& checkpoint, const std::string& split) const {
  checkpoint.set_tensor("loader." + split + ".seed", loader_.state_dict().tensor("seed"));
  if (split != "train") return;
  checkpoint.set_integer("progress.epoch_batches", size_);
  checkpoint.set_integer("progress.batch_size", LoaderAccess::stride(loader_));
  checkpoint.set_integer("progress.samples", loader_.dataset()->size());
}

void DatasetReader::restore(const State& checkpoint, const std::string& split) {
  if (const std::string key = "loader." + split + ".seed"; checkpoint.contains(key))
    set_seed(loader_, checkpoint.integer(key));
}

// The batch size, the number of ranks or the data may have changed. The epoch then goes on from the
// same sample.
void DatasetReader::find_position(const State& checkpoint, Progress& progress) {
  const State saved = checkpoint.part("progress");
  const bool had_dataset = saved.contains("samples");
  const int64_t stride = LoaderAccess::stride(loader_);
  const int64_t samples = had_dataset ? progress.batch * saved.integer("batch_size") : 0;
  if (!progress.epoch_is_complete && samples % stride > 0) {
    warn(fmt::format("batches now begin elsewhere, so the last {} samples are trained on again.",
                     samples % stride));
  }
  progress.batch = progress.epoch_is_complete
                       ? size_
                       : std::max<int64_t>(0, std::min(samples / stride, size_ - 1));
  if (had_dataset && saved.integer("samples") == loader_.dataset()->size()) return;
  warn(fmt::format(
      "the training data had {} samples, and now has {}. The rest of this epoch may repeat or miss "
      "some.",
      had_dataset ? std::to_string(saved.integer("samples")) : "a stream of",
      loader_.dataset()->size()));
}

}  // namespace fulmen::detail
