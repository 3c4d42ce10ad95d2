#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/core/mapped_file.h>

#include <memory>

// Tensors whose values lie in a file, and take memory only while they are being read. They can be
// used like any other.
namespace fulmen::detail {

/// Smaller tensors are not worth a mapping.
constexpr size_t kFewestBytesInFile = size_t{256} << 10U;

/// A part of the file's bytes, as a tensor. A write to it leaves the file as it is. Undefined if
/// the part cannot be mapped. Do not keep it for long: someone may overwrite the file.
at::Tensor bytes_in_file(const std::shared_ptr<const MappedFile>& file, std::string_view part);

/// Moves a CPU tensor's storage to a temporary file. It stays in memory if that has no room.
void spill(const at::Tensor& tensor);
/// Gives back the memory that reading or writing these bytes has taken, if they were spilled.
void drop_spilled_pages(std::string_view bytes);

/// Moves the tensor's storage into memory, if one of the above has put it in a file.
void bring_into_memory(const at::Tensor& tensor);

}  // namespace fulmen::detail
