#include <c10/util/ScopeExit.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/backends.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstdlib>
#include <iostream>
#include <sched.h>

namespace fulmen::detail {
namespace {

// Gloo's socket thread spins on a lock that its workers hold while they send. With no core to
// spare, it would wake, push the holder off its core, and spin for a whole time slice. Threads of
// the batch policy push nobody off, and new threads take the policy of the one that makes them.
auto start_threads_as_batch() {
  const sched_param priority{};
  const bool changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &priority) == 0;
  return c10::make_scope_exit([=] {
    if (changed) sched_setscheduler(0, SCHED_OTHER, &priority);
  });
}

}  // namespace

BackendPointer connect_gloo(const Job& job, const StorePointer& store, bool on_loopback) {
  const auto policy = start_threads_as_batch();
  // In LibTorch 2.10, each rank announces its connections among the results on stdout.
  const auto speak_again =
      c10::make_scope_exit([state = std::cout.rdstate()] { std::cout.clear(state); });
  std::cout.setstate(std::ios::failbit);
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(std::chrono::weeks(1));
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (on_loopback) {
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

}  // namespace fulmen::detail
