// The host's side of our CUDA kernels: the tables that they work through.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <fulmen/optim/cuda_threads.h>
#include <fulmen/optim/device_step.h>

#include <cstring>

namespace fulmen::detail {
namespace {

// The rows on the device, followed by a counter at 0. Gradients move with every backward pass, so
// it is made anew for each launch.
template <class Job>
struct Table {
  Table(const std::vector<Job>& jobs, c10::Device device) : row_count(jobs.size()) {
    const size_t size = row_count * sizeof(cuda::Row<Job>);
    const at::Tensor staged = at::empty({static_cast<int64_t>(size + sizeof(unsigned))},
                                        at::dtype(at::kByte).pinned_memory(true));
    auto* row = static_cast<cuda::Row<Job>*>(staged.data_ptr());
    for (const Job& job : jobs) {
      std::construct_at(row++, cuda::Row<Job>{blocks, job});
      blocks += (job.count + cuda::kBlockValues - 1) / cuda::kBlockValues;
    }
    std::memset(static_cast<void*>(row), 0, sizeof(unsigned));
    // A launch needs a block, even if it finds nothing to do.
    blocks = std::max<size_t>(blocks, 1);
    memory = staged.to(device, /*non_blocking=*/true);
  }

  cuda::Row<Job>* rows() const { return static_cast<cuda::Row<Job>*>(memory.data_ptr()); }
  unsigned* counter() const { return reinterpret_cast<unsigned*>(rows() + row_count); }

  size_t row_count;
  size_t blocks = 0;
  at::Tensor memory;
};

void run_on(c10::Device device, const auto& work) {
  const c10::DeviceGuard guard(device);
  cuda::launch(work);
}

}  // namespace

DeviceGradStats check_finite_and_norm_cuda(const std::vector<at::Tensor>& gradients, double unscale,
                                           double max_norm) {
  const c10::Device device = gradients.front().device();
  std::vector<cuda::MeasureJob> jobs;
  jobs.reserve(gradients.size());
  for (const at::Tensor& gradient : gradients)
    jobs.push_back({static_cast<size_t>(gradient.numel()), FlatValues(gradient)});
  const Table table(jobs, device);
  const at::TensorOptions doubles = at::device(device).dtype(at::kDouble);
  const at::Tensor sums = at::empty({static_cast<int64_t>(table.blocks)}, doubles);
  DeviceGradStats device_stats{.findings = at::empty({2}, doubles),
                               .non_finite = at::empty({}, doubles.dtype(at::kFloat)),
                               .clip = at::empty({}, doubles)};
  run_on(device, cuda::MeasureLaunch{.rows = table.rows(),
                                     .row_count = table.row_count,
                                     .blocks = table.blocks,
                                     .unscale = static_cast<float>(unscale),
                                     .max_norm = max_norm,
                                     .sums = sums.data_ptr<double>(),
                                     .blocks_done = table.counter(),
                                     .findings = device_stats.findings.data_ptr<double>(),
                                     .non_finite = device_stats.non_finite.data_ptr<float>(),
                                     .clip = device_stats.clip.data_ptr<double>()});
  if (max_norm == 0) device_stats.clip.reset();
  return device_stats;
}

void update_with_cuda(const std::vector<UpdateJob>& jobs, const PendingScale& pending,
                      const DeviceGradStats* device_stats, c10::Device device) {
  const Table table(jobs, device);
  run_on(device, cuda::UpdateLaunch{.rows = table.rows(),
                                    .row_count = table.row_count,
                                    .blocks = table.blocks,
                                    .pending = pending,
                                    .non_finite = device_stats != nullptr
                                                      ? device_stats->non_finite.data_ptr<float>()
                                                      : nullptr,
                                    .clip = device_stats != nullptr && device_stats->clip.defined()
                                                ? device_stats->clip.data_ptr<double>()
                                                : nullptr});
}

}  // namespace fulmen::detail
