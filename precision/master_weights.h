#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/precision/frozen_casts.h>
#include <fulmen/precision/rows.h>

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace torch::nn {
class Module;
}

namespace fulmen {

/// How a precision plugin casts a module.
struct CastOptions {
  /// The type that the model is cast to, if any.
  std::optional<at::ScalarType> weights;
  bool keep_batchnorm_fp32 = false;
  bool master_weights = false;
  bool stochastic_rounding = false;
  /// Patterns of the tensors and modules that are left in float32.
  std::vector<std::string> keep_fp32;
};

}  // namespace fulmen

namespace fulmen::detail {

/// Where a 16-bit value is no longer its master rounded, the master takes that value. So what a
/// hook has written between steps, as by clamping, is not lost.
void bring_up_to_date(const at::Tensor& master, const at::Tensor& narrow);

/// Casts a model, and keeps the float32 masters of its 16-bit tensors where those are wanted.
///
/// A master is not a second parameter. While a Float32View lives, the model's own tensor holds the
/// master's data. So there is no wrong copy for a hook to clip or for an optimizer to step.
class MasterWeights {
 public:
  /// Casts floating-point parameters. `Module::to` would cast integer ones too, and part those that
  /// share memory. A cast to 16 bits leaves buffers in float32, but for a cast batch norm's.
  void cast(const torch::nn::Module& model, const CastOptions& options);
  /// Gives the model its masters back for good, if it has any.
  void release();

  /// Null if it has none. It may lack what a hook has since written to the tensor.
  const at::Tensor* master_of(const at::Tensor& tensor) const;
  /// The tensor's master, up to date, or else the tensor itself.
  /// Where the master has only some rows, a copy, in which the others have the 16-bit values.
  at::Tensor precise(const at::Tensor& tensor) const;
  /// Gives the master these values, of the tensor's shape. Does nothing if there is no master.
  void assign(const at::Tensor& tensor, const at::Tensor& values) const;

  /// Frees all of the master but these rows, since other ranks step the rest.
  void keep_rows(const at::Tensor& tensor, Rows rows);
  /// Undoes that.
  void keep_whole(const at::Tensor& tensor, const at::Tensor& values);

  /// Whether the tensor is stepped in float32. Without masters that holds for float16, in which
  /// Adam's squares and epsilon flush to zero, and for stochastic rounding outside the optimizer.
  bool steps_in_float32(const at::Tensor& tensor) const;
  /// Its optimizer rounds stochastically by itself.
  void leave_rounding_of(const at::Tensor& tensor) {
    self_rounded_.insert(tensor.unsafeGetTensorImpl());
  }
  /// Converts the gradient of a tensor that is stepped in float32, so that it is summed and
  /// unscaled without loss.
  void widen_gradient(const at::Tensor& tensor) const;

  /// `precise` and `assign` also serve the weights that this has rounded.
  FrozenCasts& frozen() { return frozen_; }
  const CastOptions& settings() const { return settings_; }
  /// Set if a model has been cast to 16 bits.
  std::optional<at::ScalarType> narrow_type() const {
    const auto type = settings_.weights;
    return type && c10::isReducedFloatingType(*type) ? type : std::nullopt;
  }

 private:
  struct Pair {
    at::Tensor tensor;
    at::Tensor master;
    /// Set if the master holds only these.
    std::optional<Rows> rows;
  };

  void cast_tensors(const std::vector<at::Tensor>& tensors, at::ScalarType type);

  CastOptions settings_;
  FrozenCasts frozen_;
  std::unordered_map<const void*, Pair> pairs_;
  std::unordered_set<const void*> self_rounded_;
};

/// While it lives, those of the tensors that are stepped in float32 are float32. At its end they
/// get the rounded values.
class Float32View {
 public:
  Float32View(const MasterWeights& masters, const std::vector<at::Tensor>& tensors);
  Float32View(const Float32View&) = delete;
  Float32View& operator=(const Float32View&) = delete;
  ~Float32View();

  /// Rounds to bfloat16 at random, up or down, so that a small update survives on average.
  void round_stochastically(uint64_t seed) const;

 private:
  struct Swap {
    at::Tensor tensor;
    at::Tensor narrow;
  };

  const MasterWeights& masters_;
  std::vector<Swap> swaps_;
};

}  // namespace fulmen::detail
