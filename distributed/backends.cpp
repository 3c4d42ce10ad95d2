#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/device/gpu.h>
#include <fulmen/distributed/backends.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstdlib>

#ifdef FULMEN_CUDA
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace fulmen::detail {

BackendPointer connect_gloo(const Job& job, const StorePointer& store) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(std::chrono::weeks(1));
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (job.is_on_one_machine()) {
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } else if (interfaces != nullptr && *interfaces != '\0') {
    for (const std::string& name : split(interfaces, ','))
      options->devices.push_back(Gloo::createDeviceForInterface(name));
  } else {
    options->devices.push_back(Gloo::createDefaultDevice());
  }
  return c10::make_intrusive<Gloo>(c10::make_intrusive<c10d::PrefixStore>("gloo", store),
                                   static_cast<int>(job.rank), static_cast<int>(job.size), options);
}

#ifdef FULMEN_CUDA
BackendPointer connect_nccl(const Job& job, const StorePointer& store, Duration timeout) {
  if (job.is_on_one_machine()) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  // After our own watchdog, which can name the rank.
  options->timeout =
      std::chrono::duration_cast<std::chrono::milliseconds>(timeout + 2 * kTimeToWindDown);
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::PrefixStore>("nccl", store), static_cast<int>(job.rank),
      static_cast<int>(job.size), options);
}
#else
BackendPointer connect_nccl(const Job& /*job*/, const StorePointer& /*store*/,
                            Duration /*timeout*/) {
  throw Error(why_no_gpu());
}
#endif

}  // namespace fulmen::detail
