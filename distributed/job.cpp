#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/node.h>
#include <fulmen/distributed/job.h>

#include <cstdlib>
#include <limits>

namespace fulmen::detail {
namespace {

constexpr int64_t kHighestPort = 65535;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<int64_t> number_variable(const char* name, int64_t lowest = 0,
                                       int64_t highest = std::numeric_limits<int32_t>::max()) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  const std::optional<int64_t> number = Node::scalar(text).as_integer();
  if (number && *number >= lowest && *number <= highest) return number;
  throw InputError(fmt::format(
      "the environment variable {} is '{}'. Set it to a whole number from {} to {}, or unset it.",
      name, text, lowest, highest));
}

// "gpu[07-09,12],login1" starts with gpu07.
std::string first_host(std::string_view hosts) {
  std::string host;
  for (size_t at = 0; at < hosts.size() && hosts[at] != ',' && hosts[at] != ' '; ++at) {
    if (hosts[at] != '[') {
      host += hosts[at];
      continue;
    }
    host += hosts.substr(at + 1, hosts.find_first_of(",-]", at) - at - 1);
    at = std::min(hosts.find(']', at), hosts.size());
  }
  return host;
}

std::optional<Job> torchrun_job() {
  if (variable("RANK").empty() || variable("WORLD_SIZE").empty()) return std::nullopt;
  Job job{
      .launcher = "torchrun",
      .size = number_variable("WORLD_SIZE", 1).value(),
      .local_rank = number_variable("LOCAL_RANK").value_or(0),
      .local_size = number_variable("LOCAL_WORLD_SIZE", 1),
      .nodes = number_variable("GROUP_WORLD_SIZE", 1),
      .address = variable("MASTER_ADDR"),
      .port = static_cast<uint16_t>(number_variable("MASTER_PORT", 1, kHighestPort).value_or(0)),

      .is_supervised = !variable(kSupervisedVariable).empty()};
  job.rank = number_variable("RANK", 0, job.size - 1).value();
  job.launcher_hosts_store =
      job.is_supervised || variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (job.is_supervised) job.launcher = "an earlier Trainer";
  if (!job.nodes && job.local_size == job.size) job.nodes = 1;
  if (!job.address.empty() && job.port != 0) return job;
  if (job.size == 1) return std::nullopt;
  throw InputError(
      "RANK and WORLD_SIZE describe a job, but MASTER_ADDR or MASTER_PORT is not set. Set both to "
      "where rank 0 can be reached, or launch with torchrun.");
}

std::optional<Job> slurm_job() {
  // As in Lightning, these names mark an allocation in which processes are started by hand.
  const std::string name = variable("SLURM_JOB_NAME");
  if (variable("SLURM_PROCID").empty() || name == "bash" || name == "interactive")
    return std::nullopt;
  // A batch script's own process has these variables too, though no other task has been started.
  if (variable("ENVIRONMENT") == "BATCH" && variable("SLURM_STEP_NUM_TASKS").empty())
    return std::nullopt;
  // A step may be smaller than its allocation.
  const auto of_step = [](const char* step, const char* allocation) {
    return variable(step).empty() ? allocation : step;
  };
  Job job{.launcher = "SLURM",
          .size = number_variable(of_step("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), 1).value_or(1),
          .local_rank = number_variable("SLURM_LOCALID").value_or(0),
          .nodes = number_variable(of_step("SLURM_STEP_NUM_NODES", "SLURM_NNODES"), 1),
          .address = variable("MASTER_ADDR")};
  if (job.size == 1) return std::nullopt;
  job.rank = number_variable("SLURM_PROCID", 0, job.size - 1).value();
  if (job.nodes && job.size % *job.nodes == 0) job.local_size = job.size / *job.nodes;
  if (job.address.empty())
    job.address = first_host(variable(of_step("SLURM_STEP_NODELIST", "SLURM_NODELIST")));
  if (job.address.empty()) job.address = "127.0.0.1";
  // Lightning's choice of port, which a cluster's firewall may be set up for.
  const int64_t by_job =
      15000 +
      number_variable("SLURM_JOB_ID", 0, std::numeric_limits<int64_t>::max()).value_or(0) % 10000;
  job.port =
      static_cast<uint16_t>(number_variable("MASTER_PORT", 1, kHighestPort).value_or(by_job));
  return job;
}

}  // namespace

std::optional<Job> Job::from_environment() {
  // torchrun first, since it is often run by srun.
  std::optional<Job> job = torchrun_job();
  if (!job) job = slurm_job();
  if (job && !job->launcher_hosts_store && job->is_on_one_machine() &&
      !job->address.starts_with("127."))
    job->address = "127.0.0.1";
  return job;
}

bool Job::is_on_one_machine() const {
  return nodes == 1 || address == "localhost" || address == "::1" || address.starts_with("127.");
}

}  // namespace fulmen::detail
