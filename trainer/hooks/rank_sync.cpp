#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/signals.h>
#include <fulmen/trainer/hooks/rank_sync.h>

namespace fulmen::detail {

// Another thread's Trainer may be handling signals.
int RankSync::own_signal() const { return handles_signals_ ? SignalScope::received() : 0; }

// Only rank 0 prints, and its own causes are in the warning of the skipped step.
void RankSync::tell_cause(size_t rank, const std::string& cause) {
  constexpr size_t kMostTold = 8;
  if (rank > 0 && !cause.empty() && causes_told_.size() < kMostTold &&
      causes_told_.insert(cause).second)
    warn(fmt::format("a step was skipped, since on rank {}, {}.", rank, cause));
}

void RankSync::meet(std::string_view moment) {
  if (!group_.is_job() && log_.pending().empty()) return;
  MessageWriter own;
  own.number(own_signal()).number(std::exchange(wants_to_stop_, false));
  const Float32Layers& layers = precision_.watch().float32_layers();
  own.text(group_.is_job() && std::exchange(shared_layers_, layers.count()) != layers.count()
               ? layers.names()
               : "");
  own.text(precision_.diagnosis().take_news()).text(log_.pending().to_message());
  std::vector<std::string> logs;
  for (const std::string& message : group_.exchange(moment, own.bytes())) {
    MessageReader reader(message);
    const auto signal = reader.number<int>();
    if (agreed_signal_ == 0) agreed_signal_ = signal;
    if (reader.number<bool>()) progress_.stop_requested = true;
    precision_.watch().adopt(reader.text());
    tell_cause(logs.size(), reader.text());
    logs.push_back(reader.text());
  }
  if (agreed_signal_ != 0 && group_.is_job()) defer_signals_for_good();
  log_.receive(logs);
}

}  // namespace fulmen::detail
