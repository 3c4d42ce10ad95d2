#pragma once

#include <ATen/record_function.h>

namespace fulmen::detail {

/// While it lives, `see` gets each tensor whose values the model's own code, on this thread, passes
/// to an operation. Views, and the operations inside an operation, do not count.
class TensorReads {
 public:
  explicit TensorReads(void (*see)(const at::Tensor&));
  TensorReads(const TensorReads&) = delete;
  TensorReads& operator=(const TensorReads&) = delete;
  ~TensorReads();

 private:
  at::CallbackHandle handle_;
};

}  // namespace fulmen::detail
