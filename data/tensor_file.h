#pragma once

#include <fulmen/data/dataset.h>
#include <fulmen/data/split.h>

#include <map>

namespace fulmen::detail {

/// How rows fill a batch.
struct RowFormat {
  /// The padding, by tensor. The others get 0, or -100 if they are labels.
  std::map<std::string, double> padding;
  bool pads_left = false;
  bool keeps_float64 = false;
};

/// A safetensors file of samples. Each tensor has a row for each; or it has its rows end to end,
/// and "NAME.lengths" says how long they are.
struct TensorFile {
  /// `known_by` are the `inputs` of the file that was trained on, if any. Throws InputError.
  TensorFile(const std::filesystem::path& path, const RowFormat& format,
             const std::vector<std::string>& known_by);

  std::shared_ptr<const Dataset> dataset;
  Samples samples;
  /// The tensors that tell its samples apart.
  std::vector<std::string> inputs;
};

}  // namespace fulmen::detail
