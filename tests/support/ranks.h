#pragma once

#include <arpa/inet.h>
#include <list>
#include <sys/socket.h>

#include "support/process.h"

namespace fulmen::test {

/// A port on loopback that is free just now.
inline std::string free_port() {
  sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  const bool found =
      probe >= 0 && bind(probe, address, size) == 0 && getsockname(probe, address, &size) == 0;
  if (probe >= 0) close(probe);
  if (!found) throw std::runtime_error("there is no free port");
  return std::to_string(ntohs(place.sin_port));
}

/// The shell command that makes a process a rank of a job on this machine.
inline std::string as_rank(int rank, int size, const std::string& port) {
  return "export OMP_NUM_THREADS=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=" + port +
         " RANK=" + std::to_string(rank) + " LOCAL_RANK=" + std::to_string(rank) +
         " WORLD_SIZE=" + std::to_string(size);
}

/// A test that runs itself again as the ranks of a job, each in a real process:
///
///     if (!is_rank_of(2)) return;
class OnRanks : public testing::Test {
 protected:
  /// True in the ranks. In the first process it returns false once they have passed; a test may
  /// then go on there, or start another job, which `job` tells apart.
  bool is_rank_of(int size) {
    ++jobs_;
    if (is_rank()) return std::to_string(jobs_) == std::getenv("FULMEN_TEST_JOB");
    for (const Result& result : run_job(size))
      EXPECT_EQ(result.status, 0) << result.out << result.err;
    return false;
  }

  /// For a job that is to fail.
  std::vector<Result> run_job(int size) const {
    if (const int64_t gpus = detail::gpu_count(); gpus > 0 && gpus < size) {
      [] { GTEST_SKIP() << "NCCL needs a GPU for each rank."; }();
      throw testing::AssertionException({testing::TestPartResult::kSkip, __FILE__, __LINE__, ""});
    }
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    const std::string filter =
        std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name();
    const std::string port = free_port();
    std::list<Process> ranks;
    for (int number = 0; number < size; ++number) {
      ranks.emplace_back(std::vector{filter},
                         as_rank(number, size, port) + " FULMEN_TEST_JOB=" + std::to_string(jobs_) +
                             " FULMEN_TEST_FOLDER='" + folder().string() + "'",
                         fs::read_symlink("/proc/self/exe"));
    }
    std::vector<Result> results;
    for (Process& process : ranks) results.push_back(process.wait());
    return results;
  }

  static bool is_rank() { return std::getenv("FULMEN_TEST_JOB") != nullptr; }
  static int rank() { return is_rank() ? std::stoi(std::getenv("RANK")) : 0; }
  /// The same in all of the test's processes.
  fs::path folder() const {
    return is_rank() ? std::getenv("FULMEN_TEST_FOLDER") : own_folder_.path();
  }

 private:
  TempDir own_folder_;
  int jobs_ = 0;
};

}  // namespace fulmen::test
