#include <fulmen/core/error.h>
#include <fulmen/optim/cuda_threads.h>

namespace fulmen::detail::cuda {

constexpr const char* kNoKernels = "this fulmen was built without its CUDA kernels.";

void launch(const MeasureLaunch& /*work*/) { throw Error(kNoKernels); }
void launch(const UpdateLaunch& /*work*/) { throw Error(kNoKernels); }

}  // namespace fulmen::detail::cuda
