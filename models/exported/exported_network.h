#pragma once

#include <fulmen/data/batch.h>
#include <torch/nn/module.h>

#include <filesystem>

namespace fulmen {

namespace detail {
class Network;
}

/// A model from `torch.export`, as a part of a C++ module. It has Python's names for its weights.
///
///     encoder = register_module("encoder", std::make_shared<ExportedNetwork>("encoder.pt2"));
///     at::Tensor hidden = encoder->forward(batch)["last_hidden_state"];
class ExportedNetwork : public torch::nn::Module {
 public:
  /// Throws InputError if the file cannot be run. An archive of plain `torch.export` has only the
  /// mode that it was saved in, and `forward` refuses the other unless `allow_baked_mode`.
  explicit ExportedNetwork(const std::filesystem::path& path, bool allow_baked_mode = false);

  /// Takes the graph's arguments from `inputs` by name. The results have the keys of Python's dict.
  /// A lone tensor is "output", and those of a tuple are "output.0", "output.1" and so on.
  /// After `eval()` it runs the archive's graph for evaluation, if it has one.
  Batch forward(const Batch& inputs);

 private:
  std::shared_ptr<detail::Network> network_;
  bool allow_baked_mode_;
};

}  // namespace fulmen
