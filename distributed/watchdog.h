#pragma once

#include <fulmen/distributed/store.h>

#include <memory>
#include <thread>
#include <typeinfo>

namespace fulmen::detail {

/// Shows the job that this process lives, watches the next rank, and finds out who is at fault when
/// a wait fails. Only its own thread talks to the store, whose host may be the one that hangs.
class Watchdog {
 public:
  Watchdog(const Job& job, StorePointer store, Duration heartbeat_timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Tells the job that this rank has left.
  ~Watchdog();

  /// The rank with the lowest count is the one that the others wait for.
  void count_collective();
  /// Whose code is running, for the message if it never returns. `hook` must last for good.
  void note_activity(const std::type_info* owner, std::string_view hook);
  /// While armed, a process that does not wind down after a failure is ended.
  void set_armed(bool armed);

  std::optional<Failure> failure() const;

  // Each of these returns the job's first failure, which may be another.
  Failure report(const Failure& failure);
  Failure explain_lost_connection(const std::string& symptom);
  Failure explain_timeout(Duration timeout);

 private:
  class Board;
  // Shared, since a thread that hangs on the store is left behind.
  std::shared_ptr<Board> board_;
  std::thread pulse_;
  std::thread guard_;
};

}  // namespace fulmen::detail
