#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/signals.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/launcher.h>
#include <fulmen/distributed/store.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <ranges>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

namespace fulmen::detail {
namespace {

constexpr std::chrono::milliseconds kSupervisorPause(20);
constexpr int kCannotExecute = 127;

std::vector<char*> null_terminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

std::vector<std::string> worker_environment(const Job& job, int64_t rank) {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    variables.emplace(text.substr(0, text.find('=')), text.substr(text.find('=') + 1));
  }
  // Each would otherwise start a thread on every core.
  const std::string threads =
      std::to_string(std::max<int64_t>(1, at::get_num_threads() / job.size));
  variables.try_emplace("OMP_NUM_THREADS", threads);
  variables["RANK"] = variables["LOCAL_RANK"] = std::to_string(rank);
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = std::to_string(job.size);
  variables["GROUP_WORLD_SIZE"] = variables[kSupervisedVariable] = "1";
  variables["MASTER_ADDR"] = job.address;
  variables["MASTER_PORT"] = std::to_string(job.port);
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(name + "=" + value);
  return entries;
}

pid_t start_worker(const Job& job, int64_t rank) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string command_line = read_file("/proc/self/cmdline");
  command_line.pop_back();
  std::vector<std::string> words = split(command_line, '\0');
  std::vector<std::string> variables = worker_environment(job, rank);
  const std::vector<char*> arguments = null_terminated(words);
  const std::vector<char*> environment = null_terminated(variables);

  const pid_t launcher = getpid();
  const pid_t worker = fork();
  if (worker < 0) throw Error(fmt::format("cannot start rank {}: {}.", rank, std::strerror(errno)));
  if (worker > 0) return worker;
  // So that even a launcher that is killed leaves no process behind.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == launcher) execve(program.c_str(), arguments.data(), environment.data());
  _exit(kCannotExecute);
}

std::string how_it_ended(int64_t rank, int status) {
  if (WIFEXITED(status))
    return fmt::format("rank {} exited with status {} in mid-job.", rank, WEXITSTATUS(status));
  return fmt::format("rank {} was killed by {}{}.", rank, signal_name(WTERMSIG(status)),
                     WTERMSIG(status) == SIGKILL ? ", as happens when memory runs out" : "");
}

class Supervisor {
 public:
  explicit Supervisor(int64_t workers)
      : job_{.size = workers, .address = "127.0.0.1"}, store_(host_store(job_)) {}
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() {
    send(SIGKILL);
    for (const auto& [rank, worker] : running_) waitpid(worker, nullptr, 0);
  }

  int run() {
    for (int64_t rank = 0; rank < job_.size; ++rank) running_[rank] = start_worker(job_, rank);
    bool has_passed_signal_on = false;
    for (Duration since_failure(0); !running_.empty(); collect_ended()) {
      std::this_thread::sleep_for(kSupervisorPause);
      if (SignalScope::received() != 0 && !std::exchange(has_passed_signal_on, true))
        send(SignalScope::received());
      const std::optional<Failure> failure = recorded_failure(*store_);
      if (!failure) continue;
      since_failure += kSupervisorPause;
      // A second more than the workers give themselves, so that one can still say why it ends.
      if (since_failure > kTimeToWindDown + Duration(1)) send(SIGKILL);
      if (!failure->is_confessed && running_.contains(failure->rank))
        kill(running_[failure->rank], SIGKILL);
    }
    return conclude();
  }

 private:
  void send(int signal) const {
    for (const auto& [rank, worker] : running_) kill(worker, signal);
  }

  void collect_ended() {
    std::erase_if(running_, [&](const auto& entry) {
      const auto& [rank, worker] = entry;
      int status = 0;
      if (waitpid(worker, &status, WNOHANG) == 0) return false;
      statuses_[rank] = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
      if (!WIFEXITED(status) || look_up(*store_, pulse_key(rank)) != kLastPulse)
        record_failure(*store_, {rank, how_it_ended(rank, status)});
      return true;
    });
  }

  int conclude() {
    const std::optional<Failure> failure = recorded_failure(*store_);
    if (!failure) return std::ranges::max(statuses_ | std::views::values);
    if (failure->is_confessed) {
      note(fmt::format("That was rank {}; the job has ended.", failure->rank));
    } else if (SignalScope::received() != 0) {
      note(fmt::format("Stopped by {}: {}", signal_name(SignalScope::received()),
                       printable(failure->text)));
      return 128 + SignalScope::received();
    } else {
      note("error: " + printable(failure->text));
    }
    return std::max(1, statuses_[failure->rank]);
  }

  const SignalScope signals_{SignalScope::Response::defer};
  Job job_;
  StorePointer store_;
  std::map<int64_t, pid_t> running_;
  std::map<int64_t, int> statuses_;
};

}  // namespace

int launch_workers(int64_t workers) { return Supervisor(workers).run(); }

}  // namespace fulmen::detail
