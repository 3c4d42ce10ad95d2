#include "simulated_gpu/host_twins.h"

#include <c10/core/CPUAllocator.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/runtime.h"

namespace fulmen::simulated {
namespace {

void lay_out_as(const at::Tensor& tensor, const at::Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
}

at::Tensor twin_of(const at::Tensor& tensor, c10::Storage storage, c10::DispatchKey backend) {
  at::Tensor twin = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend), tensor.dtype());
  lay_out_as(twin, tensor);
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

// The result keeps the storage alive.
c10::DataPtr device_pointer_to(const c10::Storage& host) {
  c10::DataPtr memory(
      host.mutable_data(), new c10::Storage(host),
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::kCPU);
  return move_to_device(std::move(memory), host.nbytes(), current_gpu());
}

}  // namespace

c10::IValue with_tensors_changed(const c10::IValue& value,
                                 c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef())
    changed.push_back(with_tensors_changed(item, change));
  return changed;
}

at::Tensor HostTwins::on_host(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  for (const auto& [device, host] : tensors_) {
    if (device.is_same(tensor)) return host;
  }
  const c10::Storage& storage = tensor.storage();
  auto pair = std::ranges::find_if(storages_, [&](const Pair<c10::Storage>& known) {
    return known.device.is_alias_of(storage);
  });
  if (pair == storages_.end()) {
    const c10::Storage view(c10::Storage::use_byte_size_t(), storage.nbytes(),
                            {host_address(storage.data()), c10::kCPU},
                            c10::GetDefaultCPUAllocator(), /*resizable=*/true);
    pair = storages_.insert(pair, {storage, view});
  }
  tensors_.push_back({tensor, twin_of(tensor, pair->host, c10::DispatchKey::CPU)});
  return tensors_.back().host;
}

c10::Storage HostTwins::on_device(const c10::Storage& storage) {
  for (const auto& [device, host] : storages_) {
    if (host.is_alias_of(storage)) return device;
  }
  storages_.push_back({c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                                    device_pointer_to(storage), &device_allocator(),
                                    /*resizable=*/true),
                       storage});
  return storages_.back().device;
}

void HostTwins::write_back() {
  for (const auto& [device, host] : storages_) {
    if (host.data() == host_address(device.data())) continue;
    device.set_data_ptr_noswap(device_pointer_to(host));
    device.set_nbytes(host.nbytes());
  }
  for (const auto& [device, host] : tensors_) {
    if (const c10::Storage now = on_device(host.storage()); !now.is_alias_of(device.storage()))
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(now);
    if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
        device.storage_offset() != host.storage_offset())
      lay_out_as(device, host);
  }
}

at::Tensor HostTwins::on_device(const at::Tensor& tensor) {
  for (const auto& [device, host] : tensors_) {
    if (host.is_same(tensor)) return device;
  }
  return twin_of(tensor, on_device(tensor.storage()), c10::DispatchKey::CUDA);
}

}  // namespace fulmen::simulated
