#pragma once

#include <fulmen/core/state.h>
#include <fulmen/models/gpt_shape.h>

#include <filesystem>
#include <optional>

// A folder as `transformers` keeps a GPT-2 in.
namespace fulmen::detail {

/// Throws InputError, also for a model that computes anything that Gpt does not.
GptShape read_gpt2_shape(const std::filesystem::path& folder);
std::filesystem::path gpt2_weights_file(const std::filesystem::path& folder);
/// Under Gpt's names, and in its layout.
State read_gpt2_weights(const std::filesystem::path& file);

/// What the shape says nothing of, such as the special tokens, is kept from `original`.
void write_gpt2_folder(const std::filesystem::path& folder, const GptShape& shape,
                       const State& weights, const std::optional<std::filesystem::path>& original);

}  // namespace fulmen::detail
