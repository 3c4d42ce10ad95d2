#pragma once

#include <fulmen/core/state.h>

#include <filesystem>
#include <optional>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

constexpr const char* kFormatVersionKey = "fulmen_format_version";
constexpr int64_t kFormatVersion = 1;

/// Where a run keeps its newest state.
std::filesystem::path last_checkpoint_in(const std::filesystem::path& run_dir);

/// The file that `ckpt_path` stands for: itself, or for "last" the newest under `root`, if any.
std::optional<std::filesystem::path> resolve_checkpoint(const std::filesystem::path& ckpt_path,
                                                        const std::filesystem::path& root);

void write_checkpoint(const std::filesystem::path& path, State state);
/// Throws InputError for a file that is no checkpoint, or is one of a newer format.
State read_checkpoint(const std::filesystem::path& path);

/// Parameters and buffers by name.
State weights_of(const torch::nn::Module& module);
/// Takes them from a checkpoint or a plain state. Changes nothing unless all names and shapes fit.
void load_weights(const torch::nn::Module& module, const State& file,
                  const std::filesystem::path& path);

}  // namespace fulmen::detail
