// The check of the gradients and the update on a GPU, in one launch each.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <fulmen/optim/cuda_threads.h>

#include <cub/block/block_reduce.cuh>

namespace fulmen::detail::cuda {
namespace {

struct Lower {
  __device__ size_t operator()(size_t a, size_t b) const { return a < b ? a : b; }
};

// The block that finishes last adds up all blocks' sums, in an order that is always the same.
__global__ void __launch_bounds__(kThreads) measure_kernel(const MeasureLaunch work) {
  using SumAcross = cub::BlockReduce<double, kThreads>;
  using LowestAcross = cub::BlockReduce<size_t, kThreads>;
  __shared__ SumAcross::TempStorage sum_space;
  __shared__ LowestAcross::TempStorage lowest_space;
  __shared__ bool is_last;

  const double sum = SumAcross(sum_space).Sum(squares_of_thread(work, blockIdx.x, threadIdx.x));
  if (threadIdx.x == 0) {
    work.sums[blockIdx.x] = sum;
    // The sum must be visible before the count that announces it.
    __threadfence();
    is_last = atomicAdd(work.blocks_done, 1U) + 1 == gridDim.x;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  double squares = 0;
  size_t first_bad_block = work.blocks;
  for (size_t block = threadIdx.x; block < work.blocks; block += kThreads) {
    // Past this multiprocessor's cache, which other blocks' writes do not reach.
    const double part = __ldcg(work.sums + block);
    squares += part;
    if (!is_finite_sum(part) && block < first_bad_block) first_bad_block = block;
  }
  squares = SumAcross(sum_space).Sum(squares);
  first_bad_block = LowestAcross(lowest_space).Reduce(first_bad_block, Lower());
  if (threadIdx.x == 0) conclude(work, squares, first_bad_block);
}

__global__ void __launch_bounds__(kThreads) update_kernel(const UpdateLaunch work) {
  // A copy in registers, which the compiler can see that no store changes.
  const Row<UpdateJob> row = work.rows[row_of(work, blockIdx.x)];
  update_of_thread(work, row, blockIdx.x, threadIdx.x);
}

}  // namespace

void launch(const MeasureLaunch& work) {
  measure_kernel<<<work.blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(work);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void launch(const UpdateLaunch& work) {
  update_kernel<<<work.blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(work);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace fulmen::detail::cuda
