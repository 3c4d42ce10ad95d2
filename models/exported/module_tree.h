#pragma once

#include <fulmen/models/exported/program.h>

namespace fulmen::detail {

/// Registers the programs' parameters and buffers with `root` under their Python names, in nested
/// modules, and tells each program which those are.
void register_tensors(torch::nn::Module& root,
                      const std::vector<std::shared_ptr<Program>>& programs);

}  // namespace fulmen::detail
