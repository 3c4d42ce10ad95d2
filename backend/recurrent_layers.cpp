#include <ATen/autocast_mode.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/recurrent_layers.h>

namespace fulmen::detail {
namespace {

void recurrent_layer(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  constexpr c10::DispatchKey kAutocast = c10::DispatchKey::AutocastCUDA;
  if (type_of_recurrent_layers(at::autocast::get_autocast_dtype(c10::kCUDA)) == at::kHalf) {
    // LibTorch's own rule, further in, also lays the cast weights out for cuDNN.
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAutocast),
                       stack);
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  change_operands(op, *stack, [](const at::Tensor& tensor) {
    return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
  });
  op.callBoxed(stack);
}

}  // namespace

void install_recurrent_rule() {
  static const Registration kRule(c10::DispatchKey::AutocastCUDA,
                                  {kRecurrentLayers.begin(), kRecurrentLayers.end()},
                                  recurrent_layer);
}

}  // namespace fulmen::detail
