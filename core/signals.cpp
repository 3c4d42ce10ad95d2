#include <fulmen/core/signals.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <mutex>
#include <unistd.h>

namespace fulmen::detail {
namespace {

using Action = struct sigaction;

constexpr std::array kHandledSignals = {SIGTERM, SIGINT, SIGUSR1, SIGXFSZ, SIGPIPE};
// `timeout` and other wrappers signal a process and then its group, which is one request.
constexpr int64_t kEchoNanoseconds = 20'000'000;

// Handlers belong to the process, whose threads may each be running a Trainer.
struct SignalState {
  std::atomic<int> deferring_scopes = 0;
  std::atomic<int> received = 0;
  std::atomic<int64_t> first_interrupt_time = 0;
  std::atomic<bool> has_launcher = false;

  std::mutex mutex;
  int scopes = 0;
  std::array<Action, kHandledSignals.size()> earlier{};
};
constinit SignalState signal_state;

void write_from_handler(std::string_view text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

bool is_second_interrupt() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  int64_t first = 0;
  return !signal_state.first_interrupt_time.compare_exchange_strong(first, now) &&
         now - first > kEchoNanoseconds;
}

void handle_signal(int signal) {
  if (signal == SIGXFSZ || signal == SIGPIPE) return;
  const int interrupted_errno = errno;
  const bool is_own_interrupt = signal == SIGINT && !signal_state.has_launcher;
  if (signal_state.deferring_scopes == 0 || (is_own_interrupt && is_second_interrupt())) {
    write_from_handler("\nStopped at once by ");
    write_from_handler(signal_name(signal));
    write_from_handler(".\n");
    _exit(128 + signal);
  }
  if (int none = 0; signal_state.received.compare_exchange_strong(none, signal) && is_own_interrupt)
    write_from_handler("\nFinishing this step. Press Ctrl-C again to stop at once.\n");
  errno = interrupted_errno;
}

}  // namespace

SignalScope::SignalScope(Response response) : response_(response) {
  const std::scoped_lock lock(signal_state.mutex);
  if (response == Response::defer) ++signal_state.deferring_scopes;
  if (signal_state.scopes++ > 0) return;
  Action action{};
  action.sa_handler = handle_signal;
  action.sa_flags = SA_RESTART;
  for (size_t index = 0; index < kHandledSignals.size(); ++index)
    sigaction(kHandledSignals[index], &action, &signal_state.earlier[index]);
}

SignalScope::~SignalScope() {
  const std::scoped_lock lock(signal_state.mutex);
  if (--signal_state.scopes == 0) {
    for (size_t index = 0; index < kHandledSignals.size(); ++index)
      sigaction(kHandledSignals[index], &signal_state.earlier[index], nullptr);
  }
  if (response_ == Response::defer && --signal_state.deferring_scopes == 0) {
    signal_state.received = 0;
    signal_state.first_interrupt_time = 0;
  }
}

int SignalScope::received() { return signal_state.received; }

void leave_interrupts_to_launcher() { signal_state.has_launcher = true; }

void defer_signals_for_good() {
  [[maybe_unused]] static const auto* const kScope = new SignalScope(SignalScope::Response::defer);
}

std::string_view signal_name(int signal) {
  constexpr std::pair<int, std::string_view> kNames[] = {
      {SIGINT, "SIGINT"},   {SIGTERM, "SIGTERM"}, {SIGUSR1, "SIGUSR1"}, {SIGKILL, "SIGKILL"},
      {SIGSEGV, "SIGSEGV"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGILL, "SIGILL"},
      {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},   {SIGQUIT, "SIGQUIT"}, {SIGXCPU, "SIGXCPU"}};
  for (const auto& [number, name] : kNames) {
    if (number == signal) return name;
  }
  return "a signal";
}

}  // namespace fulmen::detail
