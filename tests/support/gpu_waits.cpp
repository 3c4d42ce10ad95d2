// On a card: the calls of which LibTorch can warn, and fulmen's own reads before their time.
#include "support/gpu_waits.h"

#include <c10/util/Exception.h>
#include <fulmen/core/profiler.h>

#ifdef FULMEN_CUDA
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace fulmen::test {
namespace {

int64_t waits = 0;

struct WarningCounter : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    if (warning.msg().find("synchronizing") != std::string::npos) ++waits;
  }
};

}  // namespace

int64_t gpu_waits() {
  static constexpr detail::Span::Marker kMarker = {
      [](std::string_view name) { waits += name == "waiting for the device" ? 1 : 0; }, [] {}};
  static WarningCounter counter;
  detail::Span::set_marker(&kMarker);
  c10::WarningUtils::set_warning_handler(&counter);
#ifdef FULMEN_CUDA
  c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
#endif
  return waits;
}

}  // namespace fulmen::test
