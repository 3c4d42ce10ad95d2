#pragma once

#include <fulmen/core/error.h>
#include <fulmen/core/formats/safetensors_file.h>

#include <filesystem>

// The checkpoint file, as docs/formats.md describes it.
namespace fulmen::detail {

constexpr const char* kFormatVersionKey = "fulmen_format_version";
constexpr const char* kChecksumKey = "fulmen_checksum";
/// Training batches so far. Only a checkpoint that can be resumed has it.
constexpr const char* kBatchesKey = "fulmen_batches";
constexpr int64_t kFormatVersion = 3;

/// The file may well be whole, so an older one must not be taken in its place.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

/// Returns the checksum.
std::string write_checkpoint(const std::filesystem::path& path, const State& state);

/// Of one tensor's type, shape and values.
std::string checksum_of(const at::Tensor& tensor);

/// Which tensors to bring into memory. The checksum covers all in any case.
enum class Contents : uint8_t { none, data, weights, for_evaluation, all };

/// Throws InputError for a file that is damaged, is no checkpoint, or is one of a newer format.
/// `borrows` leaves the weights and the optimizers' state in the file, as `SafetensorsFile::read`
/// can.
State read_checkpoint(const SafetensorsFile& file, Contents contents, bool borrows = false);
/// One that this process has just written. The tensors are borrowed from the file.
State map_checkpoint(const SafetensorsFile& file);

/// Whether the file claims to be a checkpoint.
bool is_checkpoint(const SafetensorsFile& file);

/// The module's own weights, where a callback has put others under "model".
constexpr const char* kTrainedPart = "trained";
/// Under "precision": the `state_key` of the plugin whose state is there beside the step's own.
constexpr const char* kPluginKey = "plugin";
/// The difference that leads to the state that training goes on from.
constexpr const char* kResumePoint = "resume";

}  // namespace fulmen::detail
