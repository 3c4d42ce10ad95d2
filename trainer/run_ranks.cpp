// The part of a Run that keeps several ranks in step.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>
#include <fulmen/core/random.h>
#include <fulmen/core/signals.h>
#include <fulmen/trainer/run.h>

namespace fulmen::detail {
namespace {

// Another thread's Trainer may be handling signals.
int own_signal(const TrainerOptions& options) {
  return options.handle_signals ? SignalScope::received() : 0;
}

}  // namespace

void Run::agree(std::string_view moment) {
  if (!defers_logs() || (!group().is_job() && pending_logs_.empty())) return;
  MessageWriter own;
  own.number(own_signal(options())).number(std::exchange(wants_to_stop_, false));
  own.text(pending_logs_.to_message());
  std::vector<std::string> logs;
  for (const std::string& message : group().exchange(moment, own.bytes())) {
    MessageReader reader(message);
    const auto signal = reader.number<int>();
    if (agreed_signal_ == 0) agreed_signal_ = signal;
    if (reader.number<bool>()) status_.stop_requested = true;
    logs.push_back(reader.text());
  }
  if (agreed_signal_ != 0 && group().is_job()) defer_signals_for_good();
  file_later(pending_logs_.share(logs, group(), device()));
}

bool Run::batch_end_needs_metrics() const {
  const auto needs = [this](const Hooks* listener) {
    const auto* callback = dynamic_cast<const Callback*>(listener);
    return (callback == nullptr || callback->role() != Callback::Role::progress_bar) &&
           overrides(*listener, plain_hooks_, &Hooks::on_train_batch_end);
  };
  return group().any(
      "the hooks of a batch",
      std::ranges::any_of(std::span(listeners_).first(listeners_.size() - savers_), needs));
}

void Run::agree_and_settle(std::string_view moment) {
  agree(moment);
  backlog_.settle();
}

int Run::signal() const { return group().is_job() ? agreed_signal_ : own_signal(options()); }

void Run::request_stop() { (group().is_job() ? wants_to_stop_ : status_.stop_requested) = true; }

// Data that is split at random in `setup` must be split alike, even in a program that sets no seed.
void Run::share_random_state() {
  if (!group().is_job()) return;
  const std::string own =
      is_global_zero() ? MessageWriter().state(random_state(device())).bytes() : "";
  const std::vector<std::string> all = group().exchange("the start of a run", own);
  restore_random_state(MessageReader(all.front()).state(), device());
}

DataLoader Run::shared_out(DataLoader loader) const {
  MessageWriter own;
  own.number(loader.dataset()->size()).number(loader.options().batch_size);
  State state = loader.state_dict();
  const std::vector<std::string> all =
      group().exchange("a data loader", own.number(state.integer("seed")).bytes());
  for (size_t rank = all.size(); rank-- > 0;) {
    MessageReader reader(all[rank]);
    const auto samples = reader.number<int64_t>();
    const auto batch_size = reader.number<int64_t>();
    state.set_integer("seed", reader.number<int64_t>());
    if (samples == loader.dataset()->size() && batch_size == loader.options().batch_size) continue;
    throw OptionError(
        "data",
        fmt::format("has {} samples in batches of {} on rank {}, but {} in batches of {} on "
                    "rank {}. Give every rank the whole data set; fulmen shares it out.",
                    loader.dataset()->size(), loader.options().batch_size, global_rank(), samples,
                    batch_size, rank));
  }
  loader.load_state_dict(state);
  LoaderAccess::feed(loader, {global_rank(), world_size(), device()});
  return loader;
}

std::vector<at::Tensor> Run::tensors_of_ranks(std::string_view call, const at::Tensor& own) const {
  if (!own.defined()) throw Error(fmt::format("{} was given an undefined tensor.", call));
  if (!group().is_job()) return {own.detach()};
  State state;
  state.set_tensor("value", own);
  std::vector<at::Tensor> all;
  for (const std::string& message : group().exchange(call, MessageWriter().state(state).bytes()))
    all.push_back(MessageReader(message).state().tensor("value").to(own.device()));
  return all;
}

at::Tensor Run::all_reduce(const at::Tensor& value, Reduce reduce) {
  const at::Tensor all = at::stack(tensors_of_ranks("all_reduce", value));
  if (reduce == Reduce::sum) return all.sum(0);
  if (reduce != Reduce::mean) return reduce == Reduce::min ? all.amin(0) : all.amax(0);
  return (all.is_floating_point() || all.is_complex() ? all : all.to(at::kDouble)).mean(0);
}

at::Tensor Run::all_gather(const at::Tensor& rows) {
  std::vector<at::Tensor> all = tensors_of_ranks("all_gather", rows);
  for (at::Tensor& part : all) part = part.dim() == 0 ? part.unsqueeze(0) : part;
  return at::cat(all);
}

}  // namespace fulmen::detail
