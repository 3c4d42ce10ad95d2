// Takes the place of distributed/nccl.cpp.
#include <ATen/ops/from_blob.h>
#include <fulmen/distributed/backends.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/runtime.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::detail {
namespace {

// A second Gloo group, on the host's view of the memory. As kernels do here, a call ends at once.
class SimulatedNccl final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;

  explicit SimulatedNccl(BackendPointer gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Tensors own = on_host(tensors);
    return completed(gloo_->allreduce(own, options));
  }
  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Tensors own = on_host(tensors);
    return completed(gloo_->broadcast(own, options));
  }
  WorkPointer allgather(std::vector<Tensors>& results, Tensors& tensors,
                        const c10d::AllgatherOptions& options) override {
    std::vector<Tensors> all = {on_host(results.at(0))};
    Tensors own = on_host(tensors);
    return completed(gloo_->allgather(all, own, options));
  }

 private:
  Tensors on_host(Tensors tensors) const {
    for (at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == gpu_ && tensor.is_non_overlapping_and_dense() &&
                      tensor.scalar_type() != at::kShort,
                  "NCCL takes dense tensors on the rank's own GPU, and no int16");
      tensor = at::from_blob(simulated::host_address(tensor.data_ptr()), {tensor.numel()},
                             at::dtype(tensor.scalar_type()));
    }
    return tensors;
  }
  static WorkPointer completed(WorkPointer work) {
    simulated::Timeline::instance().queue_kernel();
    work->wait();
    return work;
  }

  BackendPointer gloo_;
  c10::Device gpu_{c10::kCUDA, simulated::current_gpu()};
};

}  // namespace

BackendPointer connect_nccl(const Job& job, const StorePointer& store, bool on_loopback,
                            Duration /*timeout*/) {
  return c10::make_intrusive<SimulatedNccl>(
      connect_gloo(job, c10::make_intrusive<c10d::PrefixStore>("nccl", store), on_loopback));
}

}  // namespace fulmen::detail
