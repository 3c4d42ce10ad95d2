#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace torch::optim {
class Optimizer;
}

namespace fulmen::detail {

/// Throws the error for a call of `step()` that fulmen did not make.
[[noreturn]] void refuse_step();

/// While it lives, a virtual call of this optimizer's `step()` sets `has_stepped` and throws.
///
/// LibTorch's optimizers have no hooks, and a module may hold a pointer to its own, so the object
/// cannot be wrapped. Instead it is given a copy of its virtual table, as the Itanium ABI lays that
/// out, with one entry replaced. Nothing else about the object changes.
class StepTrap {
 public:
#if defined(__GXX_ABI_VERSION) && (defined(__x86_64__) || defined(__aarch64__)) && \
    !defined(__arm64e__)
  static constexpr bool kIsPossible = true;
#else
  static constexpr bool kIsPossible = false;
#endif

  StepTrap(torch::optim::Optimizer& optimizer, bool& has_stepped);
  StepTrap(const StepTrap&) = delete;
  StepTrap& operator=(const StepTrap&) = delete;
  ~StepTrap();

 private:
  // A table does not tell its size. Offsets and the type come before the functions.
  static constexpr size_t kEntriesBefore = 16;
  static constexpr size_t kFunctions = 64;
  struct Table {
    std::array<const void*, kEntriesBefore + kFunctions> entries;
    bool* has_stepped;
  };

  static at::Tensor spring(torch::optim::Optimizer* optimizer, std::function<at::Tensor()> closure);

  torch::optim::Optimizer* optimizer_;
  const void* const* own_table_;
  Table table_;
};

}  // namespace fulmen::detail
