#include <fmt/format.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/trainer/placement.h>

namespace fulmen::detail {
namespace {

bool uses_gpus(const TrainerOptions& options) {
  if (options.accelerator == "cpu") return false;
  if (gpu_count() > 0) return true;
  if (options.accelerator == "auto") return false;
  throw OptionError(
      "trainer.accelerator",
      fmt::format("asks for a GPU, but {}. To train on the CPU, set it to cpu.", why_no_gpu()));
}

// A job of one is joined only for a back end that is asked for by name, which is how NCCL can be
// tried on a single card.
std::optional<Job> job_to_join(const TrainerOptions& options) {
  // The workers that `devices` has asked for belong together all the same.
  const bool is_own_worker =
      std::getenv(kSupervisedVariable) != nullptr && options.devices.count() != 1;
  if (!options.join_job && !is_own_worker) return std::nullopt;
  std::optional<Job> job = Job::from_environment();
  return job && (job->size > 1 || options.strategy.process_group_backend) ? job : std::nullopt;
}

// Unset for `auto`.
std::optional<int64_t> devices_asked_for(const TrainerOptions& options, bool on_gpus) {
  const Devices& devices = options.devices;
  if (!on_gpus && (!devices.indices().empty() || devices.count() == -1)) {
    throw OptionError("trainer.devices",
                      "picks GPUs, but the run is on the CPU. Give the number of processes.");
  }
  return devices.count() == -1 ? gpu_count() : devices.count();
}

c10::Device gpu_of(const TrainerOptions& options, int64_t local_rank, bool may_be_bound) {
  const std::vector<int64_t>& listed = options.devices.indices();
  int64_t index = local_rank < std::ssize(listed) ? listed[local_rank] : local_rank;
  // SLURM may show each task only its own GPU; and over Gloo, ranks can share one.
  if (listed.empty() &&
      ((may_be_bound && gpu_count() == 1) || options.strategy.process_group_backend == "gloo"))
    index %= gpu_count();
  if (index < gpu_count()) return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
  throw OptionError("trainer.devices",
                    fmt::format("needs GPU {}, but this machine has {}, numbered from 0. Ask for "
                                "fewer, or check CUDA_VISIBLE_DEVICES.",
                                index, gpu_count()));
}

void refuse_what_needs_one_rank(const TrainerOptions& options) {
  if (!options.use_distributed_sampler) {
    throw OptionError("trainer.use_distributed_sampler",
                      "must be true on several ranks. Give every rank the whole data set, and "
                      "fulmen shares it out.");
  }
}

void check_against_job(const TrainerOptions& options, std::optional<int64_t> devices,
                       const Job& job) {
  const auto refuse_unless_equal = [&](const char* option, std::optional<int64_t> asked,
                                       std::optional<int64_t> given, std::string_view what) {
    if (!asked || !given || asked == given) return;
    throw OptionError(std::string("trainer.") + option,
                      fmt::format("is {}, but {} has started {} {}. Make them equal, or leave the "
                                  "option out.",
                                  *asked, job.launcher, *given, what));
  };
  refuse_unless_equal("num_nodes", options.num_nodes, job.nodes, "node(s)");
  refuse_unless_equal("devices", devices, job.local_size, "process(es) on this node");
  if (devices && options.num_nodes && *devices * *options.num_nodes != job.size) {
    throw OptionError("trainer.num_nodes",
                      fmt::format("times devices is {}, but {} has started {} processes. Make them "
                                  "equal, or leave the options out.",
                                  *devices * *options.num_nodes, job.launcher, job.size));
  }
  if (job.size > 1) refuse_what_needs_one_rank(options);
}

}  // namespace

int64_t workers_to_launch(const TrainerOptions& options) {
  const bool on_gpus = uses_gpus(options);
  if (!on_gpus && options.strategy.process_group_backend == "nccl") {
    throw OptionError("trainer.strategy.process_group_backend",
                      "is nccl, which needs GPUs. Set it to gloo, or leave it out.");
  }
  const std::optional<int64_t> devices = devices_asked_for(options, on_gpus);
  if (job_to_join(options)) return 0;
  if (options.num_nodes > 1) {
    throw OptionError("trainer.num_nodes",
                      fmt::format("is {}, but no launcher has started such a job. Run fulmen on "
                                  "each node through torchrun --no-python, or through srun.",
                                  *options.num_nodes));
  }
  const int64_t workers = devices.value_or(on_gpus ? gpu_count() : 1);
  for (int64_t rank = 0; on_gpus && rank < workers; ++rank)
    gpu_of(options, rank, /*may_be_bound=*/false);
  if (workers == 1) return 0;
  refuse_what_needs_one_rank(options);
  return workers;
}

Placement place(const TrainerOptions& options) {
  const bool on_gpus = uses_gpus(options);
  const std::optional<Job> job = job_to_join(options);
  if (job) check_against_job(options, devices_asked_for(options, on_gpus), *job);
  const c10::Device device =
      on_gpus ? gpu_of(options, job ? job->local_rank : 0, job && job->launcher == "SLURM")
              : c10::Device(c10::kCPU);
  if (on_gpus) use_gpu(device);
  return {device, job ? &Group::join(*job, options.strategy, device) : &Group::alone()};
}

}  // namespace fulmen::detail
