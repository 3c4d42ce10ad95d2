#pragma once

#include <fulmen/backend/interception.h>

#include <map>
#include <unordered_map>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

/// What `amp.keep_fp32` calls the operations before the first layer.
constexpr const char* kInputsLayer = "<inputs>";

/// An operation that reads a parameter, and all that follow it up to the next such one. So every
/// operation of a forward pass belongs to a layer, whose name is the same in any run.
struct Layer {
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  /// That of the module, or of the parameter if its module has children.
  std::string name;
  /// The number of the first operation in the run that it computes in float32.
  int64_t float32_from = kNever;
  /// That operation was tried in 16 bits first.
  bool was_retried = false;
};

/// A model's layers, by their parameters.
class Layers {
 public:
  /// Until this is called, there is only `inputs`.
  void list(const torch::nn::Module& model);

  Layer& inputs() { return by_name_.try_emplace(kInputsLayer, Layer{kInputsLayer}).first->second; }
  /// Null unless the tensor is a parameter, or a view of one.
  Layer* of(const at::Tensor& tensor) const;
  /// That of the first such operand.
  Layer* of(const Operands& operands) const;
  Layer* named(const std::string& name);

 private:
  std::map<std::string, Layer> by_name_;
  /// It holds the parameters, so that no other tensor gets their addresses.
  std::unordered_map<const void*, std::pair<at::Tensor, Layer*>> by_parameter_;
};

/// The same for a tensor and its views, whatever data it is given.
const void* identity_of(const at::Tensor& tensor);

}  // namespace fulmen::detail
