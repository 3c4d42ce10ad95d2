// Jobs as launchers start them, and as they end when something goes wrong.
#include <fulmen/core/formats/safetensors.h>

#include <fstream>

#include "support/data_files.h"
#include "support/ranks.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class LaunchedJob : public testing::Test {
 protected:
  std::vector<std::string> arguments(std::vector<std::string> more) const {
    more.insert(more.begin(),
                {"fit", "--config", mlp_config(), "--trainer.default_root_dir", runs.path()});
    return more;
  }

  // Two workers that would train for ever, once they are at it.
  Process& start_endless(std::vector<std::string> more = {}) {
    more.insert(more.end(), {"--trainer.devices=2", "--trainer.max_epochs=-1"});
    Process& job = launcher.emplace(arguments(more));
    EXPECT_TRUE(appears(last()));
    for (const auto& entry : fs::directory_iterator("/proc")) {
      std::ifstream stat(entry.path() / "stat");
      pid_t pid = 0;
      pid_t parent = 0;
      std::string skipped;
      if (!(stat >> pid >> skipped >> skipped >> parent) || parent != job.pid()) continue;
      const bool is_first =
          read_text(entry.path() / "environ").find("LOCAL_RANK=0") != std::string::npos;
      workers[is_first ? 0 : 1] = pid;
    }
    if (workers[0] == 0 || workers[1] == 0)
      throw std::runtime_error("the workers have not started");
    return job;
  }

  bool workers_are_gone() const {
    const auto lives = [](pid_t worker) {
      std::string state;
      std::ifstream("/proc/" + std::to_string(worker) + "/stat") >> state >> state >> state;
      return !state.empty() && state != "Z";
    };
    for (int tries = 0; tries < 500 && std::ranges::any_of(workers, lives); ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return std::ranges::none_of(workers, lives);
  }

  fs::path last() const { return runs / "version_0/checkpoints/last.safetensors"; }

  TempDir runs;
  std::optional<Process> launcher;
  std::array<pid_t, 2> workers{};
};

TEST_F(LaunchedJob, SpeaksAndWritesOnce) {
  const Result result =
      Process(arguments({"--trainer.devices=2", "--seed_everything=true"})).wait();
  ASSERT_TRUE(succeeded(result));
  EXPECT_EQ(result.out, "Results are in " + (runs / "version_0").string() + "\n");
  EXPECT_EQ(result.err.find("trainable"), result.err.rfind("trainable"));
  EXPECT_FALSE(fs::exists(runs / "version_1"));
}

TEST_F(LaunchedJob, EndsWithTheRankAndCauseWhenAWorkerIsKilled) {
  for (const int victim : {0, 1}) {
    fs::remove_all(runs / "version_0");
    Process& job = start_endless();
    kill(workers[victim], SIGKILL);
    const Result result = job.wait();
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.err,
                HasSubstr("error: rank " + std::to_string(victim) + " was killed by SIGKILL"));
    EXPECT_TRUE(workers_are_gone());
    EXPECT_TRUE(succeeded(run_in(runs, "validate", mlp_config(),
                                 {"--ckpt_path", last(), "--trainer.logger=false", "--data.val",
                                  mlp_config().parent_path() / "data.safetensors"})));
  }
}

TEST_F(LaunchedJob, EndsWhenAWorkerFreezes) {
  Process& job = start_endless({"--trainer.strategy.heartbeat_timeout=0:00:03"});
  kill(workers[0], SIGSTOP);
  const Result result = job.wait();
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, AllOf(HasSubstr("rank 0 has stalled"), HasSubstr("for 3 s")));
  EXPECT_TRUE(workers_are_gone());
}

TEST_F(LaunchedJob, LeavesNoWorkerWhenTheLauncherIsKilled) {
  start_endless().send(SIGKILL);
  EXPECT_TRUE(workers_are_gone());
}

TEST_F(LaunchedJob, SavesOnASignalEvenIfTheWorkersGetItTwice) {
  Process& job = start_endless();
  for (const pid_t worker : workers) kill(worker, SIGINT);
  job.send(SIGINT);
  const Result result = job.wait();
  EXPECT_EQ(result.status, 130);
  const std::string step = std::to_string(read_safetensors(last()).integer("progress.global_step"));
  EXPECT_THAT(result.err, HasSubstr("Stopped by SIGINT at step " + step + "."));
}

TEST_F(LaunchedJob, WindsDownInPeaceUnderAHailOfSignals) {
  Process& job = start_endless();
  // A worker's number stays its own until the launcher has collected it, and that is held still.
  job.send(SIGSTOP);
  for (int count = 0; count < 500; ++count) {
    for (const pid_t worker : workers) kill(worker, SIGTERM);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  job.send(SIGCONT);
  const Result result = job.wait();
  EXPECT_EQ(result.status, 143);
  EXPECT_THAT(result.err, AllOf(HasSubstr("The state is in"), Not(HasSubstr("at once")),
                                Not(HasSubstr("error"))));
}

TEST_F(LaunchedJob, EndsWhenARankCannotConnect) {
  // Spelled like this, the address passes for another machine's, and still leads to loopback.
  const std::string port = free_port();
  const std::string remote = " GROUP_WORLD_SIZE=2 MASTER_ADDR=LOCALHOST GLOO_SOCKET_IFNAME=";
  Process first(arguments({}), as_rank(0, 2, port) + " GROUP_WORLD_SIZE=2 GLOO_SOCKET_IFNAME=lo");
  Process second(arguments({}), as_rank(1, 2, port) + remote + "absent0");
  for (const Result& result : {second.wait(), first.wait()}) {
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.err, HasSubstr("rank 1 could not connect"));
  }
}

TEST_F(LaunchedJob, SaysBeforeItWaitsThatRankZeroIsOnLoopback) {
  const Result result =
      Process(arguments({"--trainer.strategy.timeout=0:00:01"}), as_rank(0, 2, free_port())).wait();
  EXPECT_THAT(result.err, testing::StartsWith("note: MASTER_ADDR is a loopback address"));
  EXPECT_THAT(Process(arguments({"--trainer.devices=2"})).wait().err, Not(HasSubstr("loopback")));
}

TEST_F(LaunchedJob, RunsAloneInABatchScriptWithoutSrun) {
  EXPECT_TRUE(succeeded(
      Process(arguments({"--trainer.strategy.timeout=0:00:05"}),
              "export ENVIRONMENT=BATCH SLURM_NTASKS=4 SLURM_PROCID=0 MASTER_PORT=" + free_port())
          .wait()));
}

TEST_F(LaunchedJob, CanDeclineTheOneThatSlurmDescribes) {
  const std::string job = "export SLURM_NTASKS=4 SLURM_PROCID=0 MASTER_PORT=" + free_port();
  for (const char* option : {"--trainer.devices=auto", "--trainer.devices=2"}) {
    const auto words =
        arguments({"--trainer.strategy.timeout=0:00:20", "--trainer.join_job=false", option});
    EXPECT_TRUE(succeeded(Process(words, job).wait())) << option;
  }
  const auto as_in_lightning =
      arguments({"--trainer.strategy.timeout=0:00:05", "--trainer.plugins=[LightningEnvironment]"});
  EXPECT_TRUE(succeeded(Process(as_in_lightning, job).wait()));
}

TEST_F(LaunchedJob, ListensOnlyOnLoopback) {
  const Process& job = start_endless();
  std::set<std::string> sockets;
  for (const pid_t pid : {job.pid(), workers[0], workers[1]}) {
    std::error_code closed;
    for (const auto& entry : fs::directory_iterator("/proc/" + std::to_string(pid) + "/fd"))
      sockets.insert(fs::read_symlink(entry, closed));
  }
  std::vector<std::string> addresses;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream lines(table);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      const std::vector<std::string> fields(std::istream_iterator<std::string>{words}, {});
      const bool listens = fields.at(3) == "0A";
      if (listens && sockets.contains("socket:[" + fields.at(9) + "]"))
        addresses.push_back(fields[1]);
    }
  }
  EXPECT_GE(addresses.size(), 3);
  EXPECT_THAT(addresses, testing::Each(testing::StartsWith("0100007F:")));
}

TEST_F(LaunchedJob, ReportsBadInputOnceWithItsStatus) {
  const Result result =
      Process(arguments({"--trainer.devices=3", "--model.sizes=[5, 10]", "--weights_path=null"}))
          .wait();
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("option 'model.sizes' starts with 5"));
  EXPECT_EQ(result.err.find("starts with 5"), result.err.rfind("starts with 5"));
}

TEST_F(LaunchedJob, JoinsTheOneThatSlurmDescribes) {
  const std::string job =
      "export SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_LOCALID=0 SLURM_JOB_ID=77 "
      "SLURM_NODELIST='127.0.0.[1-2,5]' MASTER_PORT=" +
      free_port();
  const auto words = arguments({"--trainer.num_nodes=2", "--data.batch_size=8"});
  Process second(words, job + " SLURM_PROCID=1");
  ASSERT_TRUE(succeeded(Process(words, job + " SLURM_PROCID=0").wait()));
  EXPECT_TRUE(succeeded(second.wait()));
  const State wanted =
      read_safetensors(mlp_config().parent_path() / "expected/weights.safetensors");
  EXPECT_TRUE(at::allclose(read_safetensors(last()).tensor("model.layers.0.weight"),
                           wanted.tensor("layers.0.weight"), 1e-4, 1e-6));
}

TEST_F(LaunchedJob, RefusesWhatTheMachineOrTheJobDoesNotHave) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"--trainer.accelerator=gpu", "true", "'trainer.accelerator' asks for a GPU"},
      {"--trainer.devices=[0, 1]", "true", "picks GPUs, but the run is on the CPU"},
      {"--trainer.devices=0", "true", "a count from 1"},
      {"--trainer.strategy=fsdp", "true", "auto, ddp, zero, or a class such as DDPStrategy"},
      {"--trainer.strategy.time_out=0:01:00", "true", "Did you mean 'timeout'?"},
      {"--trainer.num_nodes=2", "true", "no launcher has started such a job"},
      {"--trainer.num_nodes=2", as_rank(0, 2, "1") + " LOCAL_WORLD_SIZE=2",
       "has started 1 node(s)"},
      {"--trainer.devices=2", "export RANK=0 WORLD_SIZE=2",
       "MASTER_ADDR or MASTER_PORT is not set"},
      {"--trainer.devices=2", as_rank(2, 2, "1"), "RANK is '2'"}};
  for (const auto& [option, environment, message] : cases) {
    const Result result =
        Process(arguments({option}), environment + " && export CUDA_VISIBLE_DEVICES=").wait();
    EXPECT_EQ(result.status, 2) << option;
    EXPECT_THAT(result.err, HasSubstr(message));
  }
  EXPECT_TRUE(fs::is_empty(runs.path()));
}

TEST(Strategy, ReadsLightningsFormAndKeepsItInThePrintedConfig) {
  const TempDir folder;
  const fs::path config = folder.write("ddp.yaml", R"(trainer:
  devices: "0,2"
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    init_args:
      timeout: 0:05:00
      ddp_comm_hook: torch.distributed.algorithms.ddp_comm_hooks.default_hooks.bf16_compress_hook
      start_method: popen
    dict_kwargs: {find_unused_parameters: true, bucket_cap_mb: 7}
)");
  const Result printed = run({"fit", "--config", config, "--seed_everything=1", "--print_config"});
  ASSERT_TRUE(succeeded(printed));
  EXPECT_THAT(printed.out, AllOf(HasSubstr("bucket_cap_mb: 7"), HasSubstr("devices: [0, 2]"),
                                 HasSubstr("ddp_comm_hook: bf16_compress_hook")));
  EXPECT_EQ(run({"fit", "--config", folder.write("again.yaml", printed.out), "--print_config"}).out,
            printed.out);
}

// Without fulmen's launcher, the ranks have to find out by themselves.
class FailureOnRanks : public OnRanks {
 protected:
  // Returns what the other two ranks were told.
  std::vector<std::string> when_a_rank(int culprit, const std::function<void()>& misbehaves) {
    if (is_rank()) {
      Probe probe;
      probe.step = [&](const Batch& /*batch*/, int64_t index) {
        if (index == 2 && rank() == culprit) misbehaves();
        return Loss(probe.w.sum());
      };
      try {
        fit(probe, gradients_of(std::vector<double>(30, 1)),
            {.strategy = {.timeout = Duration(8)}});
      } catch (const Error& error) {
        std::cout << "told: " << error.what() << '\n';
      }
      return {};
    }
    std::vector<std::string> told;
    for (const Result& result : run_job(3)) told.push_back(result.out);
    told.erase(told.begin() + culprit);
    return told;
  }
};

TEST_F(FailureOnRanks, AnErrorOnOneRankReachesTheOthers) {
  EXPECT_THAT(when_a_rank(2, [] { throw Error("bad luck"); }),
              testing::Each(HasSubstr("told: rank 2 failed: bad luck")));
}

TEST_F(FailureOnRanks, ADeadRankIsNamed) {
  EXPECT_THAT(when_a_rank(1, [] { std::raise(SIGKILL); }),
              testing::Each(HasSubstr("told: rank 1 has died")));
}

TEST_F(FailureOnRanks, ADeadRankZeroIsNamedThoughItHeldTheStore) {
  EXPECT_THAT(when_a_rank(0, [] { std::raise(SIGKILL); }),
              testing::Each(AllOf(HasSubstr("told: rank 0 at 127.0.0.1"), HasSubstr("has died"))));
}

TEST_F(FailureOnRanks, ARankThatHangsIsNamedWithItsHookAndEnded) {
  EXPECT_THAT(when_a_rank(1, [] { std::this_thread::sleep_for(std::chrono::hours(1)); }),
              testing::Each(AllOf(HasSubstr("told: rank 1 has stalled in Probe::training_step"),
                                  Not(HasSubstr("died")))));
}

}  // namespace
}  // namespace fulmen::test
