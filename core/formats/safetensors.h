#pragma once

#include <fulmen/core/state.h>

#include <filesystem>

namespace fulmen {

/// Reads a safetensors file; its metadata becomes the state's text. Throws InputError.
State read_safetensors(const std::filesystem::path& path);

/// Writes a safetensors file, whose names and text must be UTF-8. If that fails, an earlier file at
/// `path` is left whole.
void write_safetensors(const std::filesystem::path& path, const State& state);

}  // namespace fulmen
