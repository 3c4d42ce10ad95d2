#pragma once

#include <fulmen/precision/gradients.h>

namespace fulmen::detail {

/// Tells whether gradients have been altered since it was made.
///
/// Version counters are not enough: LibTorch's `clip_grad_norm_` writes through `.data()`,
/// which they do not see. So it also hashes values.
class ScaledGradientGuard {
 public:
  enum class Depth : uint8_t {
    /// Hashes a few values of each tensor, from its first that is not zero. This costs next to
    /// nothing, and sees any tracked write and any rescaling or zeroing.
    sampled,
    /// Hashes every value, at the cost of a pass over memory for each check. On a GPU it takes the
    /// norms instead, and waits for them; `sampled` has only the version counters there.
    full,
  };

  ScaledGradientGuard(const std::vector<NamedParameter>& parameters, Depth depth);

  /// The name of a parameter that was affected, or null.
  const std::string* first_altered() const;

 private:
  struct Mark {
    const void* identity = nullptr;
    int64_t version = 0;
    size_t offset = 0;
    size_t length = 0;
    size_t hash = 0;

    bool operator==(const Mark&) const = default;
  };

  static Mark mark_of(const at::Tensor& tensor, size_t offset, size_t length);
  /// One for each parameter: the bits of its norm where `full` has to go by that, or else 0.
  std::vector<uint64_t> norms_on_gpu() const;

  const std::vector<NamedParameter>* parameters_;
  std::vector<Mark> marks_;
  std::vector<uint64_t> norms_;
};

}  // namespace fulmen::detail
