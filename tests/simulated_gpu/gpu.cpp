// Takes the place of device/gpu_cuda.cpp.
#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/core/profiler.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/runtime.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::detail {

int64_t gpu_count() { return simulated::visible_gpus(); }

std::string why_no_gpu() { return "CUDA_VISIBLE_DEVICES hides the simulated ones"; }

GpuModel gpu_model(c10::Device /*gpu*/) { return {"Simulated GPU", /*has_bfloat16=*/true}; }

void use_gpu(c10::Device gpu) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(gpu);
  static constexpr Span::Marker kMarker = {
      [](std::string_view name) { simulated::Timeline::instance().enter(name); },
      [] { simulated::Timeline::instance().leave(); }};
  Span::set_marker(&kMarker);
}

int64_t take_peak_gpu_bytes(c10::Device gpu) {
  const int64_t peak = simulated::memory_use(gpu.index()).peak;
  simulated::reset_peak(gpu.index());
  return peak;
}

std::map<std::string, double> gpu_memory_stats(c10::Device gpu) {
  const simulated::MemoryUse use = simulated::memory_use(gpu.index());
  return {{"allocated_bytes.all.current", static_cast<double>(use.in_use)},
          {"allocated_bytes.all.peak", static_cast<double>(use.peak)}};
}

}  // namespace fulmen::detail
