#pragma once

#include <fulmen/core/state.h>

#include <filesystem>

namespace fulmen::detail {

/// Whether the file starts as one that Python's `torch.save` writes.
bool is_torch_file(const std::filesystem::path& path);

/// The state dict that `torch.save` wrote, or the tensors of a module that `torch::save` wrote.
/// A dict may hold it under a key, as a Lightning checkpoint does. If it holds several and none has
/// a usual key, or if `prefix` starts with the key of one, the names start with their keys.
/// Nothing in the file is run. Throws InputError.
State read_torch_file(const std::filesystem::path& path, const std::string& prefix = "");

}  // namespace fulmen::detail
