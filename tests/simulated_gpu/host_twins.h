#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace fulmen::simulated {

/// The value with `change` applied to its tensor, or to each in its list.
c10::IValue with_tensors_changed(const c10::IValue& value,
                                 c10::function_ref<at::Tensor(const at::Tensor&)> change);

/// Lets one CPU kernel work on device memory. A GPU's tensor has one twin on the CPU, and so has
/// its storage, since kernels check which arguments are the same or overlap.
class HostTwins {
 public:
  at::Tensor on_host(const at::Tensor& tensor);
  /// Gives the GPU's tensors the sizes and the memory that the kernel has left their twins with.
  void write_back();
  /// For a result, which may be new.
  at::Tensor on_device(const at::Tensor& tensor);

 private:
  template <class T>
  struct Pair {
    T device;
    T host;
  };

  c10::Storage on_device(const c10::Storage& storage);

  std::vector<Pair<at::Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
  // What the kernel calls in turn must not meet autocast, autograd or the program's own keys again.
  c10::impl::ForceDispatchKeyGuard plain_keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace fulmen::simulated
