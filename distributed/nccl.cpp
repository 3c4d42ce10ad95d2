#include <fulmen/distributed/backends.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <cstdlib>

namespace fulmen::detail {

BackendPointer connect_nccl(const Job& job, const StorePointer& store, bool on_loopback,
                            Duration timeout) {
  if (on_loopback) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  // After our own watchdog, which can name the rank.
  options->timeout =
      std::chrono::duration_cast<std::chrono::milliseconds>(timeout + 2 * kTimeToWindDown);
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::PrefixStore>("nccl", store), static_cast<int>(job.rank),
      static_cast<int>(job.size), options);
}

}  // namespace fulmen::detail
