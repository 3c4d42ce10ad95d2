#pragma once

#include <fulmen/backend/device/gpu.h>

#include <csignal>
#include <spawn.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include "support/program.h"

namespace fulmen::test {

/// The fulmen program in a process of its own.
class Process {
 public:
  /// `limits` are shell commands to run first, such as "ulimit -f 8".
  explicit Process(std::vector<std::string> arguments, const std::string& limits = "true",
                   const fs::path& program = program_path()) {
    const std::string script = limits + R"( && exec "$@" >"$0/out" 2>"$0/err")";
    arguments.insert(arguments.begin(), {"sh", "-c", script, output_.path(), program});
    std::vector<char*> words;
    words.reserve(arguments.size() + 1);
    for (std::string& argument : arguments) words.push_back(argument.data());
    words.push_back(nullptr);
    if (posix_spawnp(&pid_, "sh", nullptr, nullptr, words.data(), environ) != 0)
      throw std::runtime_error("cannot start sh");
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (pid_ == 0) return;
    send(SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  pid_t pid() const { return pid_; }
  void send(int signal) const { kill(pid_, signal); }

  /// Death by a signal gives a negative status.
  Result wait() {
    int status = 0;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_text(output_ / "out"),
            read_text(output_ / "err")};
  }

 private:
  TempDir output_;
  pid_t pid_ = 0;
};

/// The command for two ranks. If there is only one GPU, they share it, which takes Gloo.
inline std::vector<std::string> two_ranks(std::vector<std::string> words,
                                          const std::string& strategy = "ddp") {
  const std::string backend = detail::gpu_count() == 1 ? "gloo" : "null";
  words.insert(words.end(), {"--trainer.accelerator", test_accelerator(), "--trainer.devices=2",
                             "--trainer.strategy={class_path: " + strategy +
                                 ", process_group_backend: " + backend + "}"});
  return words;
}

inline bool appears(const fs::path& path) {
  for (int tries = 0; tries < 12'000 && !fs::exists(path); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return fs::exists(path);
}

}  // namespace fulmen::test
