#pragma once

#include <fulmen/plugins/step/claim.h>
#include <fulmen/plugins/step/update.h>
#include <fulmen/precision/snapshots.h>

#include <set>

namespace fulmen::detail {

/// The model as the step sees it: its parameters, their masters, gradients and optimizers, and its
/// buffers.
class ManagedModel {
 public:
  struct OptimizerRules {
    /// Two optimizers may have one parameter.
    bool may_share = false;
    /// The loop can evaluate the loss again inside a step.
    bool can_replay = false;
    Kernels kernels = Kernels::aten;
  };

  ManagedModel() = default;
  ManagedModel(const ManagedModel&) = delete;
  ManagedModel& operator=(const ManagedModel&) = delete;
  ~ManagedModel() { masters_.release(); }

  /// The model must outlive this.
  void attach(torch::nn::Module& model);
  bool is_attached() const { return model_ != nullptr; }
  torch::nn::Module& module() const { return *model_; }
  MasterWeights& masters() { return masters_; }
  const MasterWeights& masters() const { return masters_; }

  /// The optimizers and the sharding must live until `clear_optimizers`.
  void set_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers,
                      const Sharding& sharding, const OptimizerRules& rules);
  void clear_optimizers() { updates_.clear(); }
  Updates updates() const { return updates_; }
  /// Throws when there is no such optimizer.
  Update& update(size_t optimizer) const;
  bool has_scaled_gradients() const;

  /// Lists and claims the parameters.
  void list_parameters();
  /// The same, if an optimizer has got others. A new one's gradient is multiplied by `loss_scale`.
  void refresh_parameters(double loss_scale);
  /// Those of the optimizers and the rest of the model's, each once.
  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  /// The model's parameters that no optimizer trains.
  const std::vector<NamedParameter>& untrained() const { return untrained_; }
  void warn_of_untrained_gradients();
  void allow_untrained_gradients() { has_warned_ = true; }
  /// Weights that hold infinities now, as a mask does, and frozen ones, hold them on purpose.
  void allow_present_infinities();
  /// A sentence on the first other weight that is not finite, or "".
  std::string non_finite_weight() const;

  /// Only before they are added to, rescaled or read: the update takes 16-bit gradients as they
  /// are.
  void gradients_to_float32() const;
  /// Autograd can leave two parameters with one gradient's memory, which would be unscaled twice.
  void unshare_gradients() const;

  /// Before each training forward pass. The window's first takes a copy of the buffers.
  void save_buffers();
  /// At the window's end: goes back to that copy if a buffer has turned non-finite.
  void repair_buffers(bool on_device);
  State saved_buffers() const;
  void load_saved_buffers(const State& copies);

 private:
  std::vector<NamedParameter> non_finite_weights(bool with_frozen) const;

  torch::nn::Module* model_ = nullptr;
  Claim claim_;
  MasterWeights masters_;
  std::vector<std::unique_ptr<Update>> updates_;
  bool may_share_ = false;
  std::vector<NamedParameter> parameters_;
  std::vector<NamedParameter> untrained_;
  std::set<std::string> with_infinities_;
  bool has_warned_ = false;
  BufferSnapshot buffers_;
  bool has_saved_buffers_ = false;
};

void drop_gradients(const std::vector<NamedParameter>& parameters);

}  // namespace fulmen::detail
