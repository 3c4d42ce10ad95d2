#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>

// All that needs CUDA's own headers, apart from NCCL and our kernels. A build without CUDA has a
// stand-in, which finds no GPU.
namespace fulmen::detail {

int64_t gpu_count();
/// Why there is none, and what to do about it.
std::string why_no_gpu();

struct GpuModel {
  std::string name;
  bool has_bfloat16 = false;
};
GpuModel gpu_model(c10::Device gpu);

/// Makes it this thread's GPU, and marks each Span for Nsight with an NVTX range.
void use_gpu(c10::Device gpu);

/// The most memory that tensors have taken on the GPU since the last call.
int64_t take_peak_gpu_bytes(c10::Device gpu);
std::map<std::string, double> gpu_memory_stats(c10::Device gpu);

}  // namespace fulmen::detail
