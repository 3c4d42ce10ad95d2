#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

namespace c10 {
struct Event;
}

// Copies between the host and a GPU that make neither wait. On a CPU they come to nothing.
namespace fulmen::detail {

/// The tensor in page-locked memory, from which `device` can fetch it by itself. Any thread may
/// call it.
at::Tensor pinned_for(const at::Tensor& tensor, c10::Device device);

/// Copies tensors to the device on a side stream. The host runs ahead of the GPU, so the copy goes
/// beside the work that is queued already; what is queued afterwards waits for it.
void upload(std::vector<at::Tensor>& tensors, c10::Device device);

/// Values on their way to the host.
class Readback {
 public:
  Readback() = default;
  /// Queues the copy behind whatever computes the tensor.
  explicit Readback(const at::Tensor& tensor);

  bool is_empty() const { return !values_.defined(); }
  /// Waits for that copy, and for nothing that was queued after it.
  const at::Tensor& wait() const;
  /// The same for float64.
  std::span<const double> values() const;

 private:
  at::Tensor values_;
  std::shared_ptr<c10::Event> copied_;
};

}  // namespace fulmen::detail
