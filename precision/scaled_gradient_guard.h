#pragma once

#include <fulmen/precision/gradients.h>

#include <optional>

namespace fulmen::detail {

/// Tells whether gradients have been altered since it was made, or used to change their weights.
///
/// Version counters are not enough: LibTorch's `clip_grad_norm_` and its SGD write through
/// `.data()`, which they do not see. So it also hashes values. On a GPU it compares the norms of
/// those that user code has taken, and waits for them.
class ScaledGradientGuard {
 public:
  enum class Depth : uint8_t {
    /// Hashes a few values of each tensor, from its first that is not zero. This costs next to
    /// nothing, and sees any tracked write and any rescaling or zeroing.
    sampled,
    /// Hashes every value of a gradient, at the cost of a pass over memory for each check.
    full,
  };

  struct Misuse {
    /// "altered the gradient of 'w'", or the like.
    std::string text() const;

    bool is_update() const { return !is_altered; }

    std::string parameter;
    bool is_altered = false;
    /// One piece of code has read the gradient and changed the weight.
    bool has_moved_weight = false;
  };

  ScaledGradientGuard(const std::vector<NamedParameter>& parameters, Depth depth);
  ScaledGradientGuard(const ScaledGradientGuard&) = delete;
  ScaledGradientGuard& operator=(const ScaledGradientGuard&) = delete;
  ~ScaledGradientGuard();

  /// Call it after each piece of user code. A weight may change in one, as by a clamp, and its
  /// gradient be read in another.
  std::optional<Misuse> first_misuse() const;

 private:
  struct Mark {
    const void* identity = nullptr;
    int64_t version = 0;
    size_t offset = 0;
    size_t length = 0;
    size_t hash = 0;
    bool operator==(const Mark&) const = default;
  };
  struct Marks {
    Mark gradient;
    /// Only where there is a gradient.
    Mark weight;
  };

  static Mark mark_of(const at::Tensor& tensor, size_t offset, size_t length);
  std::optional<Misuse> first_misuse_on_gpu() const;
  void forget_reads() const;

  const std::vector<NamedParameter>* parameters_;
  std::vector<at::Tensor> on_gpu_;
  mutable std::vector<Marks> marks_;
  mutable std::optional<Misuse> misuse_;
};

}  // namespace fulmen::detail
