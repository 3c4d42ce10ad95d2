#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fulmen/backend/device/transfer.h>

#include <map>

namespace fulmen::detail {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Always the same one, since LibTorch reuses freed memory only within a stream.
c10::Stream side_stream(c10::Device device) {
  thread_local std::map<c10::DeviceIndex, c10::Stream> streams;
  if (!streams.contains(device.index())) {
    streams.emplace(device.index(),
                    c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  }
  return streams.at(device.index());
}

bool is_dense_on_host(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

}  // namespace

at::Tensor pinned_for(const at::Tensor& tensor, c10::Device device) {
  if (device.is_cpu() || !is_dense_on_host(tensor)) return tensor;
  // A new thread would otherwise open a context on GPU 0.
  const c10::DeviceGuard guard(device);
  return (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).pin_memory();
}

void upload(std::vector<at::Tensor>& tensors, c10::Device device) {
  if (device.is_cpu()) return;
  const c10::Stream main = current_stream(device);
  const c10::Stream side = side_stream(device);
  for (at::Tensor& tensor : tensors) {
    if (!is_dense_on_host(tensor)) {
      if (tensor.defined()) tensor = tensor.to(device);
      continue;
    }
    const c10::StreamGuard guard(side);
    tensor = tensor.to(device, /*non_blocking=*/true);
    // Or the next upload could take its memory while the step still reads it.
    tensor.record_stream(main);
  }
  c10::Event copied(device.type());
  copied.record(side);
  copied.block(main);
}

Readback::Readback(const at::Tensor& tensor) {
  const bool on_gpu = !tensor.is_cpu();
  values_ = at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(on_gpu));
  values_.copy_(tensor.detach(), /*non_blocking=*/true);
  if (!on_gpu) return;
  copied_ = std::make_shared<c10::Event>(tensor.device().type());
  copied_->record(current_stream(tensor.device()));
}

const at::Tensor& Readback::wait() const {
  if (copied_) copied_->synchronize();
  return values_;
}

std::span<const double> Readback::values() const {
  if (is_empty()) return {};
  return {wait().const_data_ptr<double>(), static_cast<size_t>(values_.numel())};
}

}  // namespace fulmen::detail
