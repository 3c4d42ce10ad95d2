// The recurrent layers and the attention of a card, as far as they differ from a CPU's.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <fulmen/plugins/linear_backward.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "simulated_gpu/card_rules.h"
#include "simulated_gpu/host_twins.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::simulated {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A copy that stays inside the card, and so is no wait.
at::Tensor copied_inside(const at::Tensor& tensor, c10::Device device) {
  at::Tensor copy = at::empty_like(tensor, tensor.options().device(device));
  Timeline::instance().queue_kernel();
  HostTwins twins;
  twins.on_host(copy).copy_(twins.on_host(tensor));
  return copy;
}

struct MoveInside : torch::autograd::Function<MoveInside> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor, c10::Device device,
                            bool has_backward) {
    context->saved_data["home"] = tensor.device();
    context->saved_data["has_backward"] = has_backward;
    return copied_inside(tensor, device);
  }
  static variable_list backward(AutogradContext* context, const variable_list& upstreams) {
    TORCH_CHECK(context->saved_data["has_backward"].toBool(),
                "cudnn RNN backward can only be called in training mode");
    return {copied_inside(upstreams[0], context->saved_data["home"].toDevice()), {}, {}};
  }
};

// A layer or a cell. The CPU's runs in its place, with a backward pass of its own.
void recurrent(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::Stack own = torch::jit::pop(*stack, op.schema().arguments().size());
  const at::Tensor input = own.front().toTensor();
  const std::optional<int> mode = op.schema().argumentIndexWithName("train");
  const bool has_backward = !mode || own[*mode].toBool();
  // Whichever type autocast is set to.
  const bool autocasts = mode && at::autocast::is_autocast_enabled(c10::kCUDA);
  const at::ScalarType type = autocasts ? at::kHalf : input.scalar_type();
  const c10::impl::ForceDispatchKeyGuard plain_keys(c10::default_included_set,
                                                    c10::default_excluded_set);
  for (c10::IValue& value : own) {
    value = with_tensors_changed(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point()) return tensor;
      TORCH_CHECK(tensor.device() == input.device() && (autocasts || tensor.dtype() == type),
                  "Input and parameter tensors are not of the same type, or at the same device");
      return MoveInside::apply(tensor.to(type), c10::kCPU, true)
          .to(c10::promoteTypes(type, at::kFloat));
    });
  }
  op.callBoxed(own);
  for (const c10::IValue& result : own)
    stack->emplace_back(
        MoveInside::apply(result.toTensor().to(type), input.device(), has_backward));
}

// LibTorch computes it by plain products here. A card's fused kernels put the heads innermost.
void attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor query = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  if (query.dim() == 4 && query.itemsize() <= 4 && query.size(3) * query.itemsize() % 16 == 0)
    stack->back() = stack->back().toTensor().transpose(1, 2).contiguous().transpose(1, 2);
}

[[gnu::constructor]] void install_cudnn() {
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradCUDA, c10::DispatchKey::CUDA}) {
    torch::Library& library =
        *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    for (const char* name :
         {"gru.data", "gru.input", "gru_cell", "lstm.data", "lstm.input", "lstm_cell",
          "rnn_relu.data", "rnn_relu.input", "rnn_tanh.data", "rnn_tanh.input"})
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<&recurrent>());
    library.impl("scaled_dot_product_attention",
                 torch::CppFunction::makeFromBoxedFunction<&attention>());
  }
  assume_linear_backward<MoveInside>();
}

}  // namespace
}  // namespace fulmen::simulated
