#pragma once

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <fulmen/backend/device/gpu.h>

#include <cstdlib>

namespace fulmen::detail {

/// Sets LibTorch's global choice of algorithms until the result ends.
[[nodiscard]] inline auto choose_algorithms(std::optional<bool> benchmark, bool deterministic,
                                            bool only_warns) {
  at::Context& torch = at::globalContext();
  // What is not asked for is not touched, since the host's other threads read and set it too.
  auto restore = c10::make_scope_exit(
      [&torch, benchmark, deterministic, strict = torch.deterministicAlgorithms(),
       warns = torch.deterministicAlgorithmsWarnOnly(), benchmarks = torch.benchmarkCuDNN()] {
        if (deterministic) torch.setDeterministicAlgorithms(strict, warns);
        if (benchmark) torch.setBenchmarkCuDNN(benchmarks);
      });
  if (benchmark) torch.setBenchmarkCuDNN(*benchmark);
  if (!deterministic) return restore;
  torch.setDeterministicAlgorithms(true, only_warns);
  // cuBLAS is deterministic only with a workspace of a fixed size.
  if (gpu_count() > 0) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  return restore;
}

}  // namespace fulmen::detail
