#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <fulmen/precision/pending_scale.h>

#include <array>
#include <optional>
#include <vector>

// The unscale and the update as a GPU needs them: many tensors to a launch, and no value read by
// the host.
namespace fulmen::detail {

enum class Kernels : uint8_t {
  aten,
  /// fulmen's own.
  cuda,
};

/// What the check of the gradients has found, still on the device.
struct DeviceGradStats {
  /// Two float64 values: the norm, and the number of the first gradient that is not finite.
  at::Tensor findings;
  /// float32; 1 or 0.
  at::Tensor non_finite;
  /// float64, or undefined for no clip.
  at::Tensor clip;
};

/// An optimizer whose step a GPU can skip by itself.
class SkippableStep {
 public:
  virtual ~SkippableStep() = default;
  /// Steps by true gradients, unless the float32 flag is set.
  virtual void step_unless(const at::Tensor& skips) = 0;
  /// Takes back what the host has counted, once it has learned that the step was skipped.
  virtual void uncount_update() = 0;
};

/// Checks dense tensors that are yet to be multiplied by `unscale`. It writes none of them.
/// A `max_norm` of 0 is no clip.
DeviceGradStats check_finite_and_norm(const std::vector<at::Tensor>& gradients, double unscale,
                                      double max_norm);
DeviceGradStats check_finite_and_norm_cuda(const std::vector<at::Tensor>& gradients, double unscale,
                                           double max_norm);

/// One parameter's part in a step.
struct UpdateTensors {
  /// A rank may step only some rows, which must get the noise that they have in the whole.
  int64_t first_index() const { return exponents[0].defined() ? 0 : parameter.storage_offset(); }

  at::Tensor parameter;
  /// Undefined if it has none.
  at::Tensor master;
  at::Tensor gradient;
  std::array<at::Tensor, 3> slots;
  /// Defined for the slots that hold 8-bit codes.
  std::array<at::Tensor, 3> exponents;
  /// What it is stepped in.
  at::ScalarType type;
  /// Its true gradient is left in float32.
  bool widens_gradient;
  bool rounds_stochastically;
  /// For the noise of either rounding.
  uint64_t seed;
  size_t group;
  /// Counts this update.
  int64_t step;
  bool slots_are_new;
};

/// Tensors of one type, group and count of steps, as ATen's fused optimizers take them.
struct FusedUpdate {
  /// For a rule that has no fused form: does now what `divisor` stands for.
  void divide_gradients();
  /// Subtracts the amounts, unless the step is to be skipped. They may then hold anything.
  void subtract(at::TensorList targets, at::TensorList amounts, double share) const;

  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, 3> slots;
  int64_t step = 0;
  bool slots_are_new = false;
  /// The unscale and the clip, which the update applies on its way.
  std::optional<at::Tensor> divisor;
  std::optional<at::Tensor> non_finite;
};

/// The update. With `device_stats`, their clip applies too, and nothing changes after an overflow.
/// `rule` is called for each list with its group's number. The true gradients are left in `grad()`.
void update_with_aten(std::vector<UpdateTensors> updates, const PendingScale& pending,
                      const DeviceGradStats* device_stats,
                      c10::function_ref<void(size_t, FusedUpdate&)> rule);

struct UpdateJob;
void update_with_cuda(const std::vector<UpdateJob>& jobs, const PendingScale& pending,
                      const DeviceGradStats* device_stats, c10::Device device);

}  // namespace fulmen::detail
