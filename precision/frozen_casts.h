#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace fulmen::detail {

/// A model that knows which of its weights autocast would round each time that they are read.
class HasAutocastWeights {
 public:
  virtual ~HasAutocastWeights() = default;
  /// They are float32, and share their memory with no other tensor.
  virtual std::vector<at::Tensor> autocast_weights() const = 0;
};

/// Rounds the frozen ones among those weights to bfloat16 once, in place of autocast. Their exact
/// values wait in temporary files, for checkpoints and for the end of the run.
class FrozenCasts {
 public:
  /// Early in a run. The weights stay float32 until the first forward pass, so that loading and
  /// optimizers see nothing of this.
  void choose(const std::vector<at::Tensor>& weights);
  /// Before each forward pass. A weight that has thawed is float32 from then on.
  void update();
  /// Gives the model its exact weights back.
  void release();

  bool has_chosen(const at::Tensor& tensor) const {
    return weights_.contains(tensor.unsafeGetTensorImpl());
  }
  /// On the CPU. Null unless the tensor is rounded now.
  const at::Tensor* exact_of(const at::Tensor& tensor) const;

 private:
  struct Weight {
    at::Tensor tensor;
    /// Undefined until the tensor is rounded.
    at::Tensor exact;
  };

  static void restore(const Weight& weight);

  std::unordered_map<const void*, Weight> weights_;
};

}  // namespace fulmen::detail
