#include <fulmen/core/signals.h>
#include <fulmen/trainer/hooks/rank_sync.h>

namespace fulmen::detail {

// Another thread's Trainer may be handling signals.
int RankSync::own_signal() const { return handles_signals_ ? SignalScope::received() : 0; }

void RankSync::meet(std::string_view moment) {
  if (!group_.is_job() && log_.pending().empty()) return;
  MessageWriter own;
  own.number(own_signal()).number(std::exchange(wants_to_stop_, false));
  own.text(log_.pending().to_message());
  std::vector<std::string> logs;
  for (const std::string& message : group_.exchange(moment, own.bytes())) {
    MessageReader reader(message);
    const auto signal = reader.number<int>();
    if (agreed_signal_ == 0) agreed_signal_ = signal;
    if (reader.number<bool>()) progress_.stop_requested = true;
    logs.push_back(reader.text());
  }
  if (agreed_signal_ != 0 && group_.is_job()) defer_signals_for_good();
  log_.receive(logs);
}

}  // namespace fulmen::detail
