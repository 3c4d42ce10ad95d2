#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/core/error.h>
#include <fulmen/data/dataset.h>

namespace fulmen {

TensorDataset::TensorDataset(Batch tensors, std::string source)
    : tensors_(std::move(tensors)), source_(std::move(source)) {
  for (const auto& [name, tensor] : tensors_) {
    if (!tensor.defined() || tensor.dim() == 0) {
      throw InputError(fmt::format("'{}' has no rows. Give it one for each sample.", name));
    }
    if (tensor.size(0) != tensors_.size()) {
      throw InputError(
          fmt::format("'{}' has {} rows, but '{}' has {}. Give both one for each sample.", name,
                      tensor.size(0), tensors_.begin()->first, tensors_.size()));
    }
  }
}

Batch TensorDataset::load(std::span<const int64_t> rows, uint64_t /*seed*/) const {
  const at::Tensor index = at::tensor(at::IntArrayRef(rows.data(), rows.size()), at::kLong);
  Batch batch;
  for (const auto& [name, tensor] : tensors_) {
    const at::Tensor there =
        detail::pinned_for(index, tensor.device()).to(tensor.device(), /*non_blocking=*/true);
    batch.set(name, tensor.detach().index_select(0, there));
  }
  return batch;
}

}  // namespace fulmen
