#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>
#include <fulmen/backend/forward_scope.h>

// C++ modules have no forward hooks, so a forward pass is followed by its operations. Only those
// that compute are shown: a view, a gather or a ReLU can neither overflow nor make a NaN.
namespace fulmen::detail {

struct Operation {
  enum class Kind : uint8_t {
    /// It promotes mixed types.
    arithmetic,
    /// It refuses them, as `lerp` and `index_put` do.
    unmixed,
    /// A linear layer, a convolution or attention.
    product,
    recurrent,
    norm,
    /// A norm that keeps running statistics.
    batch_norm,
    loss,
    /// An embedding, which only copies rows.
    lookup,
  };

  std::string name;
  Kind kind = Kind::arithmetic;
  /// Ordinary values can give it a result that is not finite in any type, as with `log`.
  bool has_poles = false;
  bool is_random = false;
  /// It writes its result to its first operand.
  bool is_in_place = false;
  /// The place of the operand that chooses the result's type.
  std::optional<size_t> dtype_place;
};

/// An operation's arguments before its call, and its results afterwards.
using Operands = torch::jit::Stack;
using Compute = c10::function_ref<void(Operands&)>;

class Interceptor {
 public:
  virtual ~Interceptor() = default;
  /// Stands in for `compute(operands)`. The operations that this calls are not intercepted.
  virtual void run(const Operation& operation, Operands& operands, Compute compute) = 0;
};

/// Within the scope, this thread's operations go to the interceptor, ahead of autocast. Those of a
/// backward pass that starts in the scope do not. Null ends an outer scope's interception.
void intercept(ForwardScope& scope, Interceptor* interceptor);
/// Null if operations are not being intercepted just now.
Interceptor* active_interceptor();

/// Shows a fused kernel, which the dispatcher does not know, as one operation.
at::Tensor run_fused(const Operation& operation, const std::vector<at::Tensor>& tensors,
                     c10::function_ref<at::Tensor(const std::vector<at::Tensor>&)> kernel);

/// The module that is running on this thread, where that is known, as in an exported model.
inline thread_local const std::string* running_module = nullptr;
/// Set while an exported model computes what it keeps from autocast, such as rotary angles.
inline thread_local bool is_outside_autocast = false;

}  // namespace fulmen::detail
