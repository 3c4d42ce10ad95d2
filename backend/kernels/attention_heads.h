#pragma once

#include <ATen/core/Tensor.h>

// The arithmetic of attention. A thread takes one head at a time, and goes through its queries in
// blocks, so that it holds only one block's scores. Its sums are in float32.
namespace fulmen::detail {

struct AttentionOperands {
  /// Each is [batch, head, position, channel], with channels that touch. Several heads of queries
  /// may share one of keys and values.
  at::Tensor query, key, value;
  /// Undefined, or [batch, head, query, key] with keys that touch: booleans that say which keys a
  /// query sees, or float32 values to add to the scores.
  at::Tensor mask;
  bool is_causal = false;
  double scale = 1;
  double dropout = 0;
  /// With a weight's place, it decides whether dropout drops the weight.
  int64_t seed = 0;
};

void attend(const AttentionOperands& operands, const at::Tensor& output);

/// The gradients of the queries, keys and values.
std::array<at::Tensor, 3> attend_backward(const AttentionOperands& operands,
                                          const at::Tensor& upstream);

inline at::Tensor with_channels_touching(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

/// What dropout multiplies each weight by, as [batch, head, query, key].
at::Tensor dropout_factors(const AttentionOperands& operands);

}  // namespace fulmen::detail
