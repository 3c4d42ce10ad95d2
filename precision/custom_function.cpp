#include <ATen/autocast_mode.h>
#include <fulmen/core/error.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/custom_function.h>
#include <fulmen/precision/forward_watch.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen {
namespace detail {
namespace {

constexpr const char* kForwardTypesKey = "fulmen.custom_fwd";

// How a function's forward has computed, which its backward then does too.
struct ForwardTypes final : torch::CustomClassHolder, FixedTypes {
  c10::DeviceType device = c10::kCPU;
  std::optional<at::ScalarType> autocast;
};

}  // namespace

ForwardScope enter_custom_forward(torch::autograd::AutogradContext* context,
                                  std::optional<at::ScalarType> type,
                                  const std::vector<at::Tensor*>& inputs) {
  const auto types = c10::make_intrusive<ForwardTypes>();
  context->saved_data[kForwardTypesKey] = c10::IValue::make_capsule(types);
  if (at::autocast::is_autocast_enabled(c10::kCUDA)) types->device = c10::kCUDA;
  if (at::autocast::is_autocast_enabled(types->device))
    types->autocast = at::autocast::get_autocast_dtype(types->device);
  const ForwardWatch* watch = ForwardWatch::active();
  ForwardScope scope(types->device);
  if (type && (types->autocast || (watch != nullptr && watch->rules().narrow))) {
    types->autocast.reset();
    scope.enter<AutocastGuard>(types->device, std::nullopt);
    intercept(scope, nullptr);
    for (at::Tensor* input : inputs) {
      // Autocast leaves float64 alone.
      if (input->defined() && input->is_floating_point() && input->scalar_type() != at::kDouble)
        *input = input->to(*type);
    }
  } else if (watch != nullptr) {
    // At the end, since the function itself may overflow.
    struct Recorder {
      ~Recorder() {
        types.rules = watch.rules();
        types.in_float32 = watch.is_in_float32_layer();
      }
      ForwardTypes& types;
      const ForwardWatch& watch;
    };
    scope.enter<Recorder>(*types, *watch);
  }
  return scope;
}

}  // namespace detail

ForwardScope custom_bwd(torch::autograd::AutogradContext* context) {
  const auto saved = context->saved_data.find(detail::kForwardTypesKey);
  if (saved == context->saved_data.end())
    throw Error("custom_bwd was called for a function whose forward lacks custom_fwd. Add that.");
  auto& types = static_cast<detail::ForwardTypes&>(*saved->second.toCapsule());
  ForwardScope scope(types.device);
  scope.enter<AutocastGuard>(types.device, types.autocast);
  detail::intercept(scope, &types);
  return scope;
}

}  // namespace fulmen
