#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace fulmen::detail {

/// A copy of a model's buffers from before a window. A forward pass that overflows also poisons
/// batch norm's running statistics, and skipping the step does not undo that.
class BufferSnapshot {
 public:
  void take(std::vector<at::Tensor> buffers);

  /// If a buffer has turned non-finite, restores all of them, since they belong together.
  void repair();
  /// The same, decided on the device.
  void repair_without_waiting();

  /// The copy of this buffer, to save or to overwrite. Undefined if there is none.
  at::Tensor copy_of(const at::Tensor& buffer) const;

 private:
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> copies_;
};

/// A copy of weights from before a step that may have to be taken back.
class WeightCopy {
 public:
  explicit WeightCopy(std::vector<at::Tensor> weights);

  bool differs() const;
  void restore() const;

 private:
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> copies_;
};

}  // namespace fulmen::detail
