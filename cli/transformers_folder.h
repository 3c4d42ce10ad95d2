#pragma once

#include <fulmen/models/exported/exported.h>

namespace fulmen::detail {

/// Writes the folder that `from_pretrained` and `pipeline` read, for an exported model of
/// transformers with these weights. `data` is what it was trained on, with its state loaded, or
/// null. Throws InputError before anything is written.
void write_transformers_folder(const std::filesystem::path& folder, const Exported& model,
                               const State& weights, DataModule* data);

}  // namespace fulmen::detail
