#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/core/profiler.h>

#include <climits>
#include <cstdlib>
#include <dlfcn.h>
#include <filesystem>
#include <nvtx3/nvToolsExt.h>

namespace fulmen::detail {
namespace {

// NVRTC compiles cuDNN's attention and several of ATen's kernels. PyPI's opens its builtins by name
// alone, which works only if they are loaded already, as they are after `import torch`.
[[gnu::constructor]] void preload_nvrtc_builtins() {
  namespace fs = std::filesystem;
  void* torch = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  char folder[PATH_MAX];
  if (torch == nullptr || dlinfo(torch, RTLD_DI_ORIGIN, folder) != 0) return;
  const fs::path packages = fs::path(folder) / "../../nvidia";
  std::error_code absent;
  for (const fs::path& package : fs::directory_iterator(packages, absent)) {
    for (const fs::path& file : fs::directory_iterator(package / "lib", absent)) {
      if (file.filename().string().starts_with("libnvrtc-builtins.so"))
        dlopen(file.c_str(), RTLD_LAZY | RTLD_GLOBAL);
    }
  }
}

}  // namespace

int64_t gpu_count() { return c10::cuda::device_count(); }

std::string why_no_gpu() {
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    return std::string("CUDA finds none, and CUDA_VISIBLE_DEVICES is '") + visible +
           "'. Check that variable, and nvidia-smi";
  }
  return "CUDA finds none. Check that nvidia-smi lists one, with a driver for CUDA " +
         std::to_string(CUDART_VERSION / 1000);
}

GpuModel gpu_model(c10::Device gpu) {
  // This call is also what keeps a linker from dropping libtorch_cuda, which registers the device.
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(gpu.index());
  constexpr int kAmpere = 8;
  return {properties->name, properties->major >= kAmpere};
}

void use_gpu(c10::Device gpu) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::cuda::set_device(gpu.index());
  static constexpr Span::Marker kNvtx = {
      [](std::string_view name) { nvtxRangePushA(std::string(name).c_str()); },
      [] { nvtxRangePop(); }};
  Span::set_marker(&kNvtx);
}

int64_t take_peak_gpu_bytes(c10::Device gpu) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  const int64_t peak = allocator::getDeviceStats(gpu.index()).allocated_bytes.front().peak;
  allocator::resetPeakStats(gpu.index());
  return peak;
}

std::map<std::string, double> gpu_memory_stats(c10::Device gpu) {
  const auto all = c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index());
  std::map<std::string, double> stats = {
      {"num_alloc_retries", static_cast<double>(all.num_alloc_retries)},
      {"num_ooms", static_cast<double>(all.num_ooms)}};
  const auto add = [&](const std::string& name, const auto& by_pool) {
    stats[name + ".all.current"] = static_cast<double>(by_pool.front().current);
    stats[name + ".all.peak"] = static_cast<double>(by_pool.front().peak);
  };
  add("allocated_bytes", all.allocated_bytes);
  add("active_bytes", all.active_bytes);
  add("inactive_split_bytes", all.inactive_split_bytes);
  add("reserved_bytes", all.reserved_bytes);
  return stats;
}

}  // namespace fulmen::detail
