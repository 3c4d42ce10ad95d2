#pragma once

#include <fulmen/cli/report/layer_errors.h>
#include <fulmen/data/batch.h>
#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/precision/float32_layers.h>

namespace fulmen::detail {

/// Repeats each operation of a float32 pass as another precision would compute it, from the same
/// operands and gradients. So an error is its operation's own, and not handed on from earlier ones.
class ShadowPrecision {
 public:
  /// One call of an operation, which has been computed in float32.
  struct Call {
    const Operation& operation;
    /// Computes it from these operands, with the same random numbers each time.
    c10::function_ref<at::Tensor(Operands)> compute;
    const Operands& operands;
    const at::Tensor& result;
    /// The backward pass leaves the result's gradient here. Null if that is not wanted.
    std::shared_ptr<at::Tensor> gradient;
  };

  ShadowPrecision(std::string name, std::shared_ptr<PrecisionPlugin> plugin)
      : name_(std::move(name)), plugin_(std::move(plugin)) {}

  void attach(torch::nn::Module& module);
  void begin_batch(const Batch& batch);
  /// It would have this type, and so would its views.
  void mark(const at::Tensor& tensor, at::ScalarType type);
  void follow(const Call& call);
  /// Once the backward pass has left its gradients.
  void compare_gradients();

  /// The worst first.
  std::vector<LayerError> ranking() const;

 private:
  /// What a tensor would be in this precision.
  struct Shadow {
    /// It keeps another storage from getting the same address.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    at::ScalarType type;
    const Layer* producer;
  };
  /// A call in a graph of its own.
  struct Twin {
    std::vector<at::Tensor> leaves;
    at::Tensor result;
  };
  struct Pending {
    Twin exact;
    Twin shadow;
    std::shared_ptr<at::Tensor> gradient;
    LayerError error;
    bool is_float8;
  };

  const Shadow* shadow_of(const at::Tensor& tensor) const;
  at::ScalarType type_of(const at::Tensor& tensor) const;
  Twin twin_of(const Call& call, bool is_exact, bool is_kept);
  bool is_in_float8(const Call& call);
  void measure_range(const Call& call, at::ScalarType type, bool is_float8, LayerError& error);
  double loss_scale(double largest_gradient) const;
  void record(const LayerError& error);

  std::string name_;
  std::shared_ptr<PrecisionPlugin> plugin_;
  std::optional<at::ScalarType> narrow_;
  Float32Layers kept_;
  std::unordered_set<const void*> not_in_float8_;
  std::unordered_map<const void*, Shadow> of_weights_;
  std::unordered_map<const void*, Shadow> of_batch_;
  const Layer* layer_ = nullptr;
  at::ScalarType latest_type_ = at::kFloat;
  std::vector<Pending> pending_;
  std::map<std::string, LayerError> errors_;
};

}  // namespace fulmen::detail
