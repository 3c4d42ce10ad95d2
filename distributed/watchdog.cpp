#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/message.h>
#include <fulmen/distributed/watchdog.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <unistd.h>

namespace fulmen::detail {
namespace {

// Time is counted in ticks rather than read from a clock, so that a job that is suspended as a
// whole, as by Ctrl-Z, does not take its own ranks for dead.
constexpr Duration kTick(0.25);
// With a connection lost, this much silence is enough to tell whose it was.
constexpr Duration kSilenceOfTheDead(2);
constexpr Duration kTimeToExplain(5);

struct Pulse {
  explicit Pulse(const std::string& bytes) {
    MessageReader reader(bytes);
    reader.number<int64_t>();
    collectives = reader.number<int64_t>();
    activity = reader.text();
  }

  int64_t collectives;
  std::string activity;
};

}  // namespace

class Watchdog::Board {
 public:
  Board(Job own_job, StorePointer own_store, Duration limit)
      : job(std::move(own_job)), store_(std::move(own_store)), heartbeat_timeout_(limit) {}

  void keep_pulse();
  void keep_guard();
  /// Waits for the pulse thread to name a failure, and settles for `fallback` if it cannot.
  Failure verdict(std::unique_lock<std::mutex>& lock, const Failure& fallback);

  const Job job;
  std::atomic<int64_t> collectives = 0;
  std::atomic<bool> armed = false;

  std::mutex mutex;
  std::condition_variable changed;
  const std::type_info* owner = nullptr;
  std::string_view hook;
  std::optional<Failure> failure;
  std::optional<Failure> to_report;
  bool lost_connection = false;
  std::optional<Duration> timed_out_after;
  bool stopping = false;
  bool pulse_has_ended = false;

 private:
  struct Neighbour {
    std::string pulse;
    Duration silence{0};
  };

  void beat();
  std::optional<Failure> check_on(int64_t rank, bool lost, std::optional<Duration> waited);
  Failure store_is_gone() const;
  void learn(const Failure& news);

  StorePointer store_;
  Duration heartbeat_timeout_;
  int64_t beats_ = 0;
  std::map<int64_t, Neighbour> neighbours_;
  Duration store_silence_{0};
};

void Watchdog::Board::learn(const Failure& news) {
  const std::scoped_lock lock(mutex);
  if (!failure) failure = news;
  changed.notify_all();
}

Failure Watchdog::Board::store_is_gone() const {
  return {0, fmt::format("{} at {}:{} has died, or cannot be reached.",
                         job.launcher_hosts_store ? "the launcher of rank 0" : "rank 0",
                         job.address, job.port)};
}

std::optional<Failure> Watchdog::Board::check_on(int64_t rank, bool lost,
                                                 std::optional<Duration> waited) {
  const std::optional<std::string> pulse = look_up(*store_, pulse_key(rank));
  if (!pulse || (*pulse == kLastPulse && !lost && !waited)) return std::nullopt;
  if (*pulse == kLastPulse)
    return Failure{rank, fmt::format("rank {} ended while the others still needed it.", rank)};
  Neighbour& neighbour = neighbours_[rank];
  neighbour.silence = *pulse == neighbour.pulse ? neighbour.silence + kTick : Duration(0);
  neighbour.pulse = *pulse;

  const Pulse last(*pulse);
  const std::string where = last.activity.empty() ? "" : " in " + last.activity;
  if (lost && neighbour.silence >= kSilenceOfTheDead)
    return Failure{rank, fmt::format("rank {} has died{}: its connection is closed.", rank, where)};
  if (neighbour.silence >= heartbeat_timeout_) {
    return Failure{rank, fmt::format("rank {} has stalled or died{}: it gave no sign of life for "
                                     "{:g} s, the strategy's heartbeat_timeout.",
                                     rank, where, heartbeat_timeout_.count())};
  }
  if (!waited || last.collectives >= collectives) return std::nullopt;
  return Failure{rank, fmt::format("rank {} has stalled{}: the others waited {:g} s for it. If it "
                                   "needs longer, raise the strategy's timeout.",
                                   rank, where, waited->count())};
}

void Watchdog::Board::beat() {
  std::unique_lock lock(mutex);
  MessageWriter pulse;
  pulse.number(++beats_).number(collectives.load());
  pulse.text(owner != nullptr ? fmt::format("{}::{}", class_name(*owner), hook) : "");
  std::optional<Failure> found = std::exchange(to_report, std::nullopt);
  const bool lost = lost_connection;
  const std::optional<Duration> waited = timed_out_after;
  store_silence_ = {};
  lock.unlock();

  store_->set(pulse_key(job.rank), pulse.bytes());
  // A ring keeps the store's load low; everyone is asked only once something is wrong.
  const int64_t watched = lost || waited ? job.size - 1 : std::min<int64_t>(1, job.size - 1);
  for (int64_t next = 1; next <= watched && !found; ++next)
    found = check_on((job.rank + next) % job.size, lost, waited);
  found = found ? record_failure(*store_, *found) : recorded_failure(*store_);
  if (found) learn(*found);
}

void Watchdog::Board::keep_pulse() {
  try {
    for (bool stop = false; !stop;) {
      beat();
      std::unique_lock lock(mutex);
      changed.wait_for(lock, kTick, [&] { return stopping || to_report; });
      stop = stopping;
    }
    store_->set(pulse_key(job.rank), std::string(kLastPulse));
  } catch (const std::exception&) {
    learn(store_is_gone());
  }
  const std::scoped_lock lock(mutex);
  pulse_has_ended = true;
  changed.notify_all();
}

void Watchdog::Board::keep_guard() {
  std::unique_lock lock(mutex);
  for (Duration since_failure{0}; !changed.wait_for(lock, kTick, [&] { return stopping; });) {
    store_silence_ += kTick;
    if (!failure && store_silence_ > heartbeat_timeout_) failure = store_is_gone();
    if (!failure || !armed) continue;
    since_failure += kTick;
    const bool is_stuck = failure->rank == job.rank && !failure->is_confessed;
    if (since_failure < kTimeToWindDown && !is_stuck) continue;
    mute_console(job.is_supervised && !failure->is_printed_by(job.rank));
    note("error: " + printable(failure->text));
    _exit(1);
  }
}

Failure Watchdog::Board::verdict(std::unique_lock<std::mutex>& lock, const Failure& fallback) {
  const auto is_known = [&] { return failure.has_value(); };
  if (!to_report && changed.wait_for(lock, kTimeToExplain, is_known)) return *failure;
  to_report = fallback;
  changed.notify_all();
  if (!changed.wait_for(lock, kTimeToExplain, is_known)) failure = fallback;
  return *failure;
}

Watchdog::Watchdog(const Job& job, StorePointer store, Duration heartbeat_timeout)
    : board_(std::make_shared<Board>(job, std::move(store), heartbeat_timeout)),
      pulse_(&Board::keep_pulse, board_),
      guard_(&Board::keep_guard, board_) {}

Watchdog::~Watchdog() {
  std::unique_lock lock(board_->mutex);
  board_->stopping = true;
  board_->changed.notify_all();
  const bool ended =
      board_->changed.wait_for(lock, kSilenceOfTheDead, [&] { return board_->pulse_has_ended; });
  lock.unlock();
  guard_.join();
  if (ended) {
    pulse_.join();
  } else {
    pulse_.detach();
  }
}

void Watchdog::count_collective() { ++board_->collectives; }
void Watchdog::set_armed(bool armed) { board_->armed = armed; }

void Watchdog::note_activity(const std::type_info* owner, std::string_view hook) {
  const std::scoped_lock lock(board_->mutex);
  board_->owner = owner;
  board_->hook = hook;
}

std::optional<Failure> Watchdog::failure() const {
  const std::scoped_lock lock(board_->mutex);
  return board_->failure;
}

Failure Watchdog::report(const Failure& failure) {
  std::unique_lock lock(board_->mutex);
  if (board_->failure) return *board_->failure;
  board_->to_report = failure;
  return board_->verdict(lock, failure);
}

Failure Watchdog::explain_lost_connection(const std::string& symptom) {
  std::unique_lock lock(board_->mutex);
  board_->lost_connection = true;
  const int64_t rank = board_->job.rank;
  return board_->verdict(
      lock, {rank, fmt::format("rank {} lost its connection to the job: {}", rank, symptom)});
}

Failure Watchdog::explain_timeout(Duration timeout) {
  std::unique_lock lock(board_->mutex);
  board_->timed_out_after = timeout;
  const int64_t rank = board_->job.rank;
  return board_->verdict(lock, {rank, fmt::format("rank {} waited {:g} s for the others in vain. "
                                                  "Check the network between them.",
                                                  rank, timeout.count())});
}

}  // namespace fulmen::detail
