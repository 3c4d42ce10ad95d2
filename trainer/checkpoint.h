#pragma once

#include <fulmen/core/error.h>
#include <fulmen/core/state.h>

#include <filesystem>

// The checkpoint file, as docs/checkpoints.md describes it.
namespace fulmen::detail {

constexpr const char* kFormatVersionKey = "fulmen_format_version";
constexpr const char* kChecksumKey = "fulmen_checksum";
/// Training batches so far. Only a checkpoint that can be resumed has it.
constexpr const char* kBatchesKey = "fulmen_batches";
constexpr int64_t kFormatVersion = 1;

/// The file may well be whole, so an older one must not be taken in its place.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

/// Returns the checksum.
std::string write_checkpoint(const std::filesystem::path& path, const State& state);

/// Throws InputError for a file that is damaged, is no checkpoint, or is one of a newer format.
State read_checkpoint(const std::filesystem::path& path);
/// One that this process has just written. The tensors are read-only views of the file.
State map_checkpoint(const std::filesystem::path& path);

/// Whether a safetensors file's content claims to be a checkpoint.
bool is_checkpoint(const State& file);
/// The checks of `read_checkpoint`, on a file that has been read.
State verified_checkpoint(State file, const std::filesystem::path& path);

/// The difference that leads to the state that training goes on from.
constexpr const char* kResumePoint = "resume";

}  // namespace fulmen::detail
