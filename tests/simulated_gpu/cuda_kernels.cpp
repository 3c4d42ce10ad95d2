// Takes the place of optim/cuda_kernels.cu. Loops stand in for the threads.
#include <fulmen/optim/cuda_threads.h>

#include <span>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::detail::cuda {
namespace {

template <class... Types>
void map_to_host(Types*&... pointers) {
  const auto map_one = []<class T>(T*& pointer) {
    auto* mapped = static_cast<T*>(simulated::host_address(pointer));
    TORCH_CHECK(pointer == nullptr || mapped != pointer,
                "CUDA error: an illegal memory access was encountered");
    pointer = mapped;
  };
  (map_one(pointers), ...);
}

}  // namespace

void launch(const MeasureLaunch& work) {
  simulated::Timeline::instance().queue_kernel();
  MeasureLaunch own = work;
  map_to_host(own.rows, own.sums, own.blocks_done, own.findings, own.non_finite, own.clip);
  std::vector rows(own.rows, own.rows + own.row_count);
  for (Row<MeasureJob>& row : rows) map_to_host(row.job.values.data);
  own.rows = rows.data();

  double squares = 0;
  size_t first_bad_block = own.blocks;
  for (size_t block = 0; block < own.blocks; ++block) {
    for (size_t thread = 0; thread < kThreads; ++thread)
      squares += squares_of_thread(own, block, thread);
    if (!is_finite_sum(squares)) first_bad_block = std::min(first_bad_block, block);
  }
  conclude(own, squares, first_bad_block);
}

void launch(const UpdateLaunch& work) {
  simulated::Timeline::instance().queue_kernel();
  UpdateLaunch own = work;
  map_to_host(own.rows, own.non_finite, own.clip);
  for (size_t block = 0; block < own.blocks; ++block) {
    Row<UpdateJob> row = own.rows[row_of(own, block)];
    UpdateJob& job = row.job;
    map_to_host(job.weights.data, job.rounded_copy.data, job.gradients.data,
                job.treated_gradients.data);
    for (FlatValues& slot : job.slots) map_to_host(slot.data);
    for (size_t thread = 0; thread < kThreads; ++thread) update_of_thread(own, row, block, thread);
  }
}

}  // namespace fulmen::detail::cuda
