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

bool same_bits(const at::Tensor& a, const at::Tensor& b);

/// `copy_`, also between layouts and into an expanded tensor.
void copy_into(at::Tensor target, at::Tensor source);

}  // namespace fulmen::detail
