#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/precision/named_parameter.h>

#include <optional>
#include <string>
#include <vector>

namespace fulmen {

/// The gradient of one parameter.
struct Gradient {
  std::string name;
  at::Tensor parameter;
  /// `parameter.grad()`, or its stored values if it is sparse. Change it in place.
  at::Tensor values;
};

namespace detail {

class Update;
constexpr const char* kSpoiledByHook = "a hook made the gradients non-finite";

}  // namespace detail

/// The true, finite gradients of the tensors that an optimizer is about to update, each once.
///
/// This is the only handle that can clip. It exists only between the unscale and the step, and
/// cannot be made, copied or moved, so a clip cannot meet scaled gradients.
class Gradients {
 public:
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  ~Gradients() = default;

  /// One entry for each parameter that has a gradient.
  std::vector<Gradient> entries() const;

  /// Which of the module's optimizers these are for, from 0.
  size_t optimizer_index() const;

  /// The p-norm of all gradients as they are now, as a float64 scalar. `p` may be infinity.
  /// For a hook that `runs_ahead` it may be on a GPU, and is NaN if the step has overflowed.
  at::Tensor norm(double p = 2) const;

  /// Scales all gradients down to a p-norm of at most `max_norm`. Returns the norm before that.
  at::Tensor clip_by_norm(double max_norm, double p = 2);
  /// The same with a threshold that you have computed from `norm`, and need not wait for.
  at::Tensor clip_by_norm(const at::Tensor& max_norm, double p = 2);

  /// Limits each value to between `-max_value` and `max_value`.
  void clip_by_value(double max_value);

  /// Vetoes this step: no weight, optimizer state or per-step schedule will change.
  void skip_step(std::string reason);
  bool step_is_skipped() const;

 private:
  friend class detail::Update;
  Gradients(const std::vector<detail::NamedParameter>& parameters, size_t optimizer_index,
            at::Tensor overflowed)
      : parameters_(&parameters),
        optimizer_index_(optimizer_index),
        overflowed_(std::move(overflowed)) {}

  const std::vector<detail::NamedParameter>* parameters_;
  size_t optimizer_index_;
  /// Defined while the host runs ahead of a GPU. The step then checks what the hooks leave.
  at::Tensor overflowed_;
  std::optional<std::string> veto_;
};

}  // namespace fulmen
