#pragma once

#include <fulmen/core/state.h>
#include <fulmen/precision/layers.h>

#include <set>
#include <unordered_set>

namespace fulmen::detail {

/// The layers that compute in float32 in a 16-bit run: those of `amp.keep_fp32`, and those that
/// have overflowed.
class Float32Layers {
 public:
  /// `patterns` are those of the option.
  void attach(const torch::nn::Module& model, const std::vector<std::string>& patterns);

  Layers& layers() { return layers_; }
  bool empty() const { return patterns_.empty() && overflowed_.empty(); }
  /// Whether an operand is a tensor that the option names, such as a buffer.
  bool names_one_of(const Operands& operands) const;

  /// The operation of this number has overflowed.
  void add(Layer& layer, int64_t operation);
  /// Adds those of a checkpoint or of another rank, from that operation on.
  void adopt(const std::string& names, int64_t next_operation);
  /// Those that have overflowed, one to a line.
  std::string names() const;
  size_t count() const { return overflowed_.size(); }

  /// Tells the user, if there are new ones.
  void announce();

 private:
  Layers layers_;
  std::vector<std::string> patterns_;
  std::unordered_set<const void*> named_;
  std::set<std::string> overflowed_;
  size_t announced_ = 0;
};

}  // namespace fulmen::detail
