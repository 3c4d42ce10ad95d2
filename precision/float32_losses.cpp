#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fulmen/precision/float32_losses.h>
#include <torch/library.h>

namespace fulmen::detail {
namespace {

// The conversion must happen above autograd, and LibTorch has no spare key there. This one belongs
// to a device that it does not ship, so nothing else is registered under it.
constexpr c10::DispatchKey kLossKey = c10::DispatchKey::AutocastIPU;

void loss_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_once(kLossKey);
  for (auto argument = stack->end() - std::ssize(op.schema().arguments()); argument != stack->end();
       ++argument) {
    if (!argument->isTensor()) continue;
    const at::Tensor& tensor = argument->toTensor();
    if (tensor.defined() && c10::isReducedFloatingType(tensor.scalar_type()))
      *argument = tensor.to(at::kFloat);
  }
  op.callBoxed(stack);
}

struct LossKernels {
  LossKernels() {
    others.fallback(torch::CppFunction::makeFallthrough());
    for (const char* name : {"binary_cross_entropy",
                             "binary_cross_entropy_with_logits",
                             "cosine_embedding_loss",
                             "cross_entropy_loss",
                             "ctc_loss.IntList",
                             "ctc_loss.Tensor",
                             "hinge_embedding_loss",
                             "huber_loss",
                             "kl_div",
                             "l1_loss",
                             "margin_ranking_loss",
                             "mse_loss",
                             "multi_margin_loss",
                             "multilabel_margin_loss",
                             "nll_loss",
                             "nll_loss2d",
                             "nll_loss_nd",
                             "poisson_nll_loss",
                             "smooth_l1_loss",
                             "soft_margin_loss",
                             "triplet_margin_loss"}) {
      losses.impl(name, torch::CppFunction::makeFromBoxedFunction<&loss_in_float32>());
    }
  }

  torch::Library others{torch::Library::IMPL, "_", kLossKey, __FILE__, __LINE__};
  torch::Library losses{torch::Library::IMPL, "aten", kLossKey, __FILE__, __LINE__};
};

}  // namespace

void install_float32_losses() { static const LossKernels kKernels; }

Float32Losses::Float32Losses(bool enabled)
    : was_included_(c10::impl::tls_is_dispatch_key_included(kLossKey)),
      was_excluded_(c10::impl::tls_is_dispatch_key_excluded(kLossKey)) {
  if (!enabled) return;
  install_float32_losses();
  c10::impl::tls_set_dispatch_key_included(kLossKey, true);
  c10::impl::tls_set_dispatch_key_excluded(kLossKey, false);
}

Float32Losses::~Float32Losses() {
  c10::impl::tls_set_dispatch_key_included(kLossKey, was_included_);
  c10::impl::tls_set_dispatch_key_excluded(kLossKey, was_excluded_);
}

}  // namespace fulmen::detail
