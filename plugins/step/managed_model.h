#pragma once

#include <fulmen/plugins/step/claim.h>
#include <fulmen/plugins/step/update.h>
#include <fulmen/precision/snapshots.h>

#include <set>

namespace fulmen::detail {

/// The model as the step sees it: its parameters, their masters and gradients, and its buffers.
class ManagedModel {
 public:
  ManagedModel() = default;
  ManagedModel(const ManagedModel&) = delete;
  ManagedModel& operator=(const ManagedModel&) = delete;
  ~ManagedModel() { masters_.release(); }

  /// The model must outlive this.
  void attach(const torch::nn::Module& model);
  bool is_attached() const { return model_ != nullptr; }
  const torch::nn::Module& module() const { return *model_; }
  MasterWeights& masters() { return masters_; }
  const MasterWeights& masters() const { return masters_; }

  /// Lists and claims the parameters. Throws if two optimizers have one, unless they `may_share`.
  void list_parameters(Updates updates, bool may_share);
  /// Those of the optimizers and the rest of the model's, each once.
  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  /// The model's parameters that no optimizer trains.
  const std::vector<NamedParameter>& untrained() const { return untrained_; }
  void warn_of_untrained_gradients();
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

  const torch::nn::Module* model_ = nullptr;
  Claim claim_;
  MasterWeights masters_;
  std::vector<NamedParameter> parameters_;
  std::vector<NamedParameter> untrained_;
  std::set<std::string> with_infinities_;
  bool has_warned_ = false;
  BufferSnapshot buffers_;
  bool has_saved_buffers_ = false;
};

void drop_gradients(const std::vector<NamedParameter>& parameters);

}  // namespace fulmen::detail
