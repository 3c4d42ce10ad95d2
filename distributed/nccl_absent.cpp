#include <fulmen/backend/device/gpu.h>
#include <fulmen/core/error.h>
#include <fulmen/distributed/backends.h>

namespace fulmen::detail {

BackendPointer connect_nccl(const Job& /*job*/, const StorePointer& /*store*/, bool /*on_loopback*/,
                            Duration /*timeout*/) {
  throw Error(why_no_gpu());
}

}  // namespace fulmen::detail
