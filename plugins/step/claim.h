#pragma once

#include <fulmen/precision/gradients.h>

namespace fulmen::detail {

/// Marks tensors as one plugin's. Two plugins on one tensor would each unscale its gradient by a
/// scale of their own.
class Claim {
 public:
  Claim() = default;
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { release(); }

  /// Throws if another claim holds one of them.
  void add(const std::vector<NamedParameter>& parameters);
  void release();
  /// By any claim.
  static bool is_held(const at::Tensor& tensor);

 private:
  // Held so that no other tensor can take the address of one that is claimed.
  std::vector<at::Tensor> tensors_;
};

}  // namespace fulmen::detail
