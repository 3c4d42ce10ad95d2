#pragma once

#include <fulmen/core/state.h>

namespace torch::nn {
class Module;
}

// Checkpoints that leave frozen weights out. The base is what the model holds before a checkpoint
// is loaded: its first weights, or those of `weights_path`. In place of such a weight, a checkpoint
// has the checksum of the base's.
namespace fulmen::detail {

bool needs_base(const State& weights);

/// The weights, with those that they leave out taken from `base`. Throws InputError if that is
/// another base. `source` is for the message.
State with_base(State weights, const torch::nn::Module& base, const std::string& source);

/// The frozen parameters that still have the base's values.
class FrozenWeights {
 public:
  /// While the module holds its base, uncast. `to_load` is what will be loaded over it.
  void note_base(const torch::nn::Module& module, const State& to_load);
  /// With the weights that training starts from, which the precision may have rounded.
  void note_start(const State& weights);

  /// Puts checksums in the place of those that have not changed since.
  State left_out_of(State weights) const;

 private:
  struct Checksums {
    std::string of_base;
    std::string at_start;
  };

  std::map<std::string, Checksums> checksums_;
};

}  // namespace fulmen::detail
