#include <fulmen/backend/device/gpu.h>
#include <fulmen/core/error.h>

namespace fulmen::detail {

int64_t gpu_count() { return 0; }

std::string why_no_gpu() {
  return "this fulmen was built without CUDA. On a machine with a GPU, ./dev builds it with CUDA; "
         "with CMake, pass -DFULMEN_CUDA=ON";
}

GpuModel gpu_model(c10::Device /*gpu*/) { throw Error(why_no_gpu()); }
void use_gpu(c10::Device /*gpu*/) { throw Error(why_no_gpu()); }
int64_t take_peak_gpu_bytes(c10::Device /*gpu*/) { throw Error(why_no_gpu()); }
std::map<std::string, double> gpu_memory_stats(c10::Device /*gpu*/) { throw Error(why_no_gpu()); }

}  // namespace fulmen::detail
