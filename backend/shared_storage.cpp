#include <fulmen/backend/shared_storage.h>

#include <map>

namespace fulmen::detail {
namespace {

// The element after the last one that the tensor covers.
int64_t end_of(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return last + 1;
}

}  // namespace

const void* storage_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.numel() == 0) return tensor.unsafeGetTensorImpl();
  return tensor.storage().unsafeGetStorageImpl();
}

std::vector<at::Tensor> converted_together(const std::vector<at::Tensor>& tensors,
                                           const at::TensorOptions& to, bool copy) {
  std::map<std::pair<const void*, at::ScalarType>, std::vector<size_t>> groups;
  for (size_t index = 0; index < tensors.size(); ++index)
    groups[{storage_of(tensors[index]), tensors[index].scalar_type()}].push_back(index);

  std::vector<at::Tensor> results(tensors.size());
  for (const auto& [storage, members] : groups) {
    const at::Tensor& first = tensors[members.front()];
    if (std::ranges::all_of(members, [&](size_t index) { return tensors[index].is_same(first); })) {
      const at::Tensor converted = first.variable_data().to(to, /*non_blocking=*/false, copy);
      for (const size_t index : members) results[index] = converted;
      continue;
    }
    int64_t begin = first.storage_offset();
    int64_t end = begin;
    for (const size_t index : members) {
      begin = std::min(begin, tensors[index].storage_offset());
      end = std::max(end, end_of(tensors[index]));
    }
    const at::Tensor block = first.variable_data()
                                 .as_strided({end - begin}, {1}, begin)
                                 .to(to, /*non_blocking=*/false, copy);
    for (const size_t index : members) {
      const at::Tensor& view = tensors[index];
      const int64_t offset = block.storage_offset() + view.storage_offset() - begin;
      results[index] = block.as_strided(view.sizes(), view.strides(), offset).variable_data();
    }
  }
  return results;
}

}  // namespace fulmen::detail
