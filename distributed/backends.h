#pragma once

#include <fulmen/distributed/store.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace fulmen::detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

/// Returns once every rank has connected. It has no timeout to speak of: Group keeps the time.
BackendPointer connect_gloo(const Job& job, const StorePointer& store, bool on_loopback);
/// Connects on first use.
BackendPointer connect_nccl(const Job& job, const StorePointer& store, bool on_loopback,
                            Duration timeout);

}  // namespace fulmen::detail
