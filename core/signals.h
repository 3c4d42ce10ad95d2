#pragma once

#include <cstdint>
#include <string_view>

namespace fulmen::detail {

/// Handles SIGTERM, SIGINT and SIGUSR1 while it lives, then puts the earlier handlers back.
/// Meanwhile a write past the limit on file sizes, or to a `tee` that Ctrl-C has ended, fails
/// instead of killing.
class SignalScope {
 public:
  enum class Response : uint8_t {
    /// Exit with 128 + the signal.
    exit,
    /// Note it for `received`. A second SIGINT still exits.
    defer,
  };

  explicit SignalScope(Response response);
  SignalScope(const SignalScope&) = delete;
  SignalScope& operator=(const SignalScope&) = delete;
  ~SignalScope();

  /// The first signal that was deferred, or 0.
  static int received();

 private:
  Response response_;
};

/// For a worker, which gets each Ctrl-C twice: from the terminal, and from its launcher. A second
/// SIGINT no longer ends this process, and neither is announced.
void leave_interrupts_to_launcher();

/// For a rank that is stopping on a signal, which may reach it again by way of its launcher while
/// it winds down. From here to the process's end, signals are deferred.
void defer_signals_for_good();

/// Safe in a handler.
std::string_view signal_name(int signal);

}  // namespace fulmen::detail
