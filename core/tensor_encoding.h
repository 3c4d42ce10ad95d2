#pragma once

#include <fulmen/core/state.h>

// Tensors that are more than a block of numbers of one of safetensors' types.
namespace fulmen::detail {

/// Sparse tensors, and those of other types, are kept under this name and their own.
constexpr std::string_view kEncodedPrefix = "fulmen_encoded.";

/// The same state in tensors that a file or a message can hold.
State encoded(const State& state);
/// Undoes that. Throws InputError with the bare cause.
State decoded(State state);

/// The tensor with its values laid out as in a file.
at::Tensor as_stored(const at::Tensor& tensor);
/// The bytes of a tensor that `as_stored` has returned.
inline std::string_view bytes_of(const at::Tensor& stored) {
  return {static_cast<const char*>(stored.const_data_ptr()), stored.nbytes()};
}

bool same_bits(const at::Tensor& a, const at::Tensor& b);

/// `copy_`, also between layouts and into an expanded tensor.
void copy_into(at::Tensor target, at::Tensor source);

}  // namespace fulmen::detail
