#pragma once

#include <fulmen/core/state.h>

#include <filesystem>

namespace fulmen::detail {

/// Whether the file starts as one that Python's `torch.save` writes.
bool is_torch_file(const std::filesystem::path& path);

/// The state dict that `torch.save` wrote: the saved dict itself, or the one that it holds under a
/// usual key, as a Lightning checkpoint does. Nothing in the file is run. Throws InputError.
State read_torch_file(const std::filesystem::path& path);

}  // namespace fulmen::detail
