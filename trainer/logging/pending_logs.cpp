#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <fulmen/trainer/logging/pending_logs.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// A rank without rows has no say, unless none has any.
LogEntry reduced_over_ranks(std::vector<LogEntry> entries) {
  LogEntry result = entries.front();
  std::erase_if(entries, [](const LogEntry& entry) { return entry.weight == 0; });
  if (entries.empty()) return result;
  Reduced sum{.reduce = result.reduce};
  for (const LogEntry& entry : entries) sum.add(entry.value, entry.weight);
  // A learning rate must not change in its last digit for having been averaged.
  const bool all_equal =
      std::ranges::count(entries, entries.front().value, &LogEntry::value) == std::ssize(entries);
  result.value = all_equal && result.reduce != Reduce::sum ? entries.front().value : sum.result();
  result.weight = sum.weight;
  return result;
}

}  // namespace

std::vector<LogEntry> SharedLogs::reduced() const {
  const std::span<const double> values = values_.values();
  const size_t values_per_rank = values.size() / by_rank_.size();
  // A rank's nth call for a name goes with the others' nth.
  std::map<std::pair<std::string, size_t>, size_t> numbers;
  std::vector<std::vector<LogEntry>> calls;
  for (size_t rank = 0; rank < by_rank_.size(); ++rank) {
    std::map<std::string, size_t> seen;
    for (auto [entry, place] : by_rank_[rank]) {
      if (place) entry.value = values[rank * values_per_rank + *place];
      const auto [call, is_new] =
          numbers.try_emplace({entry.name, seen[entry.name]++}, calls.size());
      if (is_new) calls.emplace_back();
      calls[call->second].push_back(std::move(entry));
    }
  }
  std::vector<LogEntry> entries;
  entries.reserve(calls.size());
  for (std::vector<LogEntry>& call : calls) entries.push_back(reduced_over_ranks(std::move(call)));
  return entries;
}

void PendingLogs::add(LogEntry entry, const at::Tensor& tensor) {
  logged_.push_back({std::move(entry), std::nullopt});
  if (!tensor.defined()) return;
  logged_.back().place = tensors_.size();
  // A copy, since the caller may go on to change it.
  tensors_.push_back(
      tensor.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true).reshape({}));
}

std::vector<LogEntry> PendingLogs::own() const {
  std::vector<LogEntry> entries;
  entries.reserve(logged_.size());
  for (const auto& [entry, place] : logged_) {
    entries.push_back(entry);
    if (place) entries.back().value = tensors_[*place].item<double>();
  }
  return entries;
}

std::string PendingLogs::to_message() const {
  MessageWriter message;
  for (const auto& [entry, place] : logged_) {
    message.text(entry.name).number(entry.value).number(entry.weight).number(entry.reduce);
    for (const bool flag : {entry.on_step, entry.on_epoch, entry.in_batch, entry.has_own_row,
                            entry.logger, entry.prog_bar, place.has_value()})
      message.number(flag);
  }
  return message.bytes();
}

SharedLogs PendingLogs::share(const std::vector<std::string>& messages, Group& group,
                              c10::Device device) {
  SharedLogs shared;
  size_t most_on_device = 0;
  for (const std::string& message : messages) {
    std::vector<SharedLogs::Logged>& logged = shared.by_rank_.emplace_back();
    size_t on_device = 0;
    for (MessageReader reader(message); !reader.at_end();) {
      LogEntry entry{reader.text(), reader.number<double>(), reader.number<double>(),
                     reader.number<Reduce>()};
      for (bool* flag : {&entry.on_step, &entry.on_epoch, &entry.in_batch, &entry.has_own_row,
                         &entry.logger, &entry.prog_bar})
        *flag = reader.number<bool>();
      logged.push_back({entry, reader.number<bool>() ? std::optional(on_device++) : std::nullopt});
    }
    most_on_device = std::max(most_on_device, on_device);
  }
  logged_.clear();
  std::vector<at::Tensor> tensors = std::exchange(tensors_, {});
  if (most_on_device == 0) return shared;
  if (tensors.size() < most_on_device)
    tensors.resize(most_on_device, at::zeros({}, at::device(device).dtype(at::kDouble)));
  shared.values_ = Readback(group.all_gather(at::stack(tensors)).wait());
  return shared;
}

}  // namespace fulmen::detail
