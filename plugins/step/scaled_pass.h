#pragma once

#include <fulmen/plugins/step/device_checks.h>
#include <fulmen/precision/named_parameter.h>
#include <torch/csrc/autograd/function_hook.h>

#include <atomic>

namespace fulmen::detail {

/// What fulmen's hooks share in one backward pass under a loss scale.
struct ScaledPass {
  /// In float32 at least, since a true gradient may be too small for float16.
  at::Tensor unscaled(const at::Tensor& gradient) const;
  /// Undoes that for what a hook has made of `original`. If that had overflowed, so has the result.
  at::Tensor scaled(const at::Tensor& result, const at::Tensor& original) const;
  at::Tensor scale_on(c10::Device device) const;
  /// Whether a node on this device runs on the thread that writes the parameters' gradients.
  bool may_read_gradients(c10::Device device) const {
    return parameters.front().tensor.device() == device;
  }

  const std::vector<NamedParameter>& parameters;
  DeviceChecks& checks;
  /// Without dimensions. On a GPU, the host may not know its value yet.
  at::Tensor scale;
  /// Counts the passes of a run.
  int64_t number = 0;
  /// The user's hooks in this pass, and the calls of them so far.
  int64_t hooks = 0;
  std::atomic<int64_t> hook_calls = 0;
};

/// A hook that is in the graph for one pass. Afterwards `inner` takes its place, if there is one.
template <class Hook>
struct Interposed : Hook {
  Interposed(ScaledPass& shared, std::unique_ptr<Hook> users)
      : pass(&shared), inner(std::move(users)) {}

  ScaledPass* pass;
  std::unique_ptr<Hook> inner;
};

/// A 16-bit tensor in float32, and any other as it is.
at::Tensor widened(const at::Tensor& tensor);
/// 0 if all values are finite, and otherwise NaN.
at::Tensor nan_unless_finite(const at::Tensor& gradient);

}  // namespace fulmen::detail
