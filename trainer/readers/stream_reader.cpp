#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/distributed/message.h>
#include <fulmen/trainer/readers/stream_reader.h>

namespace fulmen::detail {
namespace {

constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();
constexpr const char* kStreamPart = "loader.train.stream";

// A stream may fill the same tensors again for its next batch.
Batch cloned(const Batch& batch) {
  return transformed(batch, [](const std::string& /*name*/, const at::Tensor& tensor) {
    return tensor.defined() ? tensor.clone() : tensor;
  });
}

}  // namespace

StreamReader::StreamReader(std::shared_ptr<BatchStream> stream, const ReaderOptions& options,
                           Group& group, ErrorContext& errors)
    : stream_(std::move(stream)), group_(group), errors_(errors), overfits_(options.overfits) {
  is_sharded_ = group.size() > 1 && errors.run(*stream_, "shard", [&] {
    return stream_->shard(group.rank(), group.size());
  });
  round_ = is_sharded_ ? 1 : group.size();
  turn_ = is_sharded_ ? 0 : group.rank();
  const int64_t own_size = stream_->size().value_or(-1);
  int64_t longest = -1;
  for (const std::string& size :
       group.exchange("a stream", MessageWriter().number(own_size).bytes()))
    longest = std::max(longest, MessageReader(size).number<int64_t>());

  if (longest >= 0) {
    const auto round = static_cast<int64_t>(round_);
    size_ = limited_batches(options.limit, (longest + round - 1) / round, options.limit_name);
  } else if (!options.limit.is_fraction() || options.limit.value() == 0) {
    size_ = options.limit.of(0);
  } else if (options.limit.value() != 1) {
    throw OptionError("trainer." + options.limit_name,
                      fmt::format("is a fraction, but {} has no size. Give a number of batches.",
                                  stream_->state_key()));
  }
}

void StreamReader::start_epoch(int64_t epoch) {
  errors_.run(*stream_, "reset", [&] { stream_->reset(overfits_ ? 0 : epoch); });
  taken_ = 0;
  has_ended_ = false;
  ahead_.clear();
  rows_.reset();
}

// In the middle of an epoch, the stream is where it should be already.
void StreamReader::seek(int64_t epoch, int64_t position, std::optional<int64_t> limit) {
  position_ = position;
  end_ = std::min(size_.value_or(kEndless), limit.value_or(kEndless));
  if (position == 0) start_epoch(epoch);
}

std::optional<Batch> StreamReader::read() {
  if (has_ended_) return std::nullopt;
  std::optional<Batch> batch = errors_.run(*stream_, "next", [&] { return stream_->next(); });
  has_ended_ = !batch;
  if (batch) ++taken_;
  if (!batch || !batch->empty()) return batch;
  throw Error(
      fmt::format("{}::next returned a batch without tensors. To end the epoch, return "
                  "std::nullopt.",
                  stream_->state_key()));
}

void StreamReader::read_ahead() {
  while (ahead_.size() < round_ && !has_ended_) {
    const std::optional<Batch> batch = read();
    if (batch) ahead_.push_back(cloned(*batch));
  }
  // A batch of no rows is still a batch.
  const int64_t own = turn_ < ahead_.size() ? std::max<int64_t>(ahead_[turn_].size(), 1) : 0;
  int64_t all = 0;
  for (const std::string& rows :
       group_.exchange("the next batch", MessageWriter().number(own).bytes()))
    all += MessageReader(rows).number<int64_t>();
  rows_ = {own, all};
}

std::optional<BatchItem> StreamReader::next() {
  if (position_ >= end_) return std::nullopt;
  if (!rows_) read_ahead();
  const auto [own, all] = *rows_;
  if (all == 0) return std::nullopt;
  share_ = static_cast<double>(own) / static_cast<double>(all);
  if (!ahead_.empty()) stand_in_ = ahead_[own > 0 ? turn_ : 0];
  for (size_t left = std::min(round_, ahead_.size()); left > 0; --left) ahead_.pop_front();
  rows_.reset();
  BatchItem item{stand_in_, position_++, own > 0, /*is_last=*/true};
  if (position_ >= end_) return item;
  read_ahead();
  item.is_last = rows_->second == 0;
  return item;
}

void StreamReader::save(State& checkpoint, const std::string& split) const {
  if (split != "train") return;
  State state;
  state.set_text("class", stream_->state_key());
  state.set_part("own", errors_.run(*stream_, "state_dict", [&] { return stream_->state_dict(); }));
  state.set_integer("shards", is_sharded_ ? group_.size() : 1);
  state.set_integer("taken", taken_);
  state.set_integer("has_ended", has_ended_ ? 1 : 0);
  for (size_t place = 0; place < ahead_.size(); ++place)
    state.set_part(fmt::format("ahead.{}", place), state_of_batch(ahead_[place]));
  if (ahead_.empty() && has_ended_ && is_sharded_)
    state.set_part("stand_in", state_of_batch(stand_in_));
  checkpoint.set_part(kStreamPart, state);
}

void StreamReader::find_position(const State& checkpoint, Progress& progress) {
  const State state = checkpoint.part(kStreamPart);
  if (state.empty() || state.text("class") != stream_->state_key() ||
      state.integer("shards") != (is_sharded_ ? group_.size() : 1)) {
    warn(
        fmt::format("the checkpoint's position is in other data, or in the shards of another "
                    "number of ranks. So {} starts this epoch again.",
                    stream_->state_key()));
    if (!progress.epoch_is_complete) progress.batch = 0;
    return;
  }
  // The limit may have been lowered.
  if (progress.batch > 0 && progress.batch >= size_.value_or(kEndless))
    progress.epoch_is_complete = true;
  const bool is_inside_epoch = progress.batch > 0 && !progress.epoch_is_complete;
  if (is_inside_epoch) start_epoch(progress.epoch);
  if (const State own = state.part("own"); !own.empty()) {
    errors_.run(*stream_, "load_state_dict", [&] { stream_->load_state_dict(own); });
  } else if (is_inside_epoch) {
    note(
        fmt::format("{} has no state_dict, so the epoch's first {} batches are read again and "
                    "passed over.",
                    stream_->state_key(), state.integer("taken")));
    while (taken_ < state.integer("taken") && !has_ended_) read();
  }
  taken_ = state.integer("taken");
  has_ended_ = state.integer("has_ended") != 0;
  for (State batch; !(batch = state.part(fmt::format("ahead.{}", ahead_.size()))).empty();)
    ahead_.push_back(batch_of_state(batch));
  stand_in_ = batch_of_state(state.part("stand_in"));
}

}  // namespace fulmen::detail
