#pragma once

#include <fulmen/core/state.h>

// Exported weights must hold no other tensor, so they carry their data's state as text.
namespace fulmen::detail {

/// The metadata for what a checkpoint knows of its data, less the training samples' fingerprints.
State metadata_of_data(const State& checkpoint);

/// Those entries of the checkpoint again. Empty for other metadata. Throws InputError.
State data_of_metadata(const State& metadata);

}  // namespace fulmen::detail
