#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/operand_casts.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/core/assignment.h>

namespace fulmen::detail {
namespace {

thread_local const OperandRules* active_rules = nullptr;

void loss_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                     torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_once(kCastKey);
  change_operands(op, *stack, [](const at::Tensor& tensor) {
    return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
  });
  op.callBoxed(stack);
}

void layer_in_one_type(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                       torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_once(kCastKey);
  if (const OperandRules* rules = active_rules; rules && !rules->float32_tensors.empty()) {
    bool has_narrow = false;
    at::ScalarType type = rules->narrow;
    change_operands(op, *stack, [&](const at::Tensor& tensor) {
      has_narrow = has_narrow || tensor.scalar_type() == rules->narrow;
      if (tensor.scalar_type() == at::kFloat &&
          std::ranges::count(rules->float32_tensors, storage_of(tensor), storage_of) > 0)
        type = at::kFloat;
      return tensor;
    });
    if (has_narrow)
      change_operands(op, *stack, [&](const at::Tensor& tensor) { return tensor.to(type); });
  }
  op.callBoxed(stack);
}

}  // namespace

void install_operand_casts(bool with_layers) {
  static const Registration kLosses(kCastKey,
                                    {"binary_cross_entropy",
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
                                     "triplet_margin_loss"},
                                    loss_in_float32);
  if (!with_layers) return;
  static const Registration kLayers(kCastKey,
                                    {"_sparse_addmm",
                                     "_sparse_mm",
                                     "addmm",
                                     "addmv",
                                     "baddbmm",
                                     "batch_norm",
                                     "bilinear",
                                     "bmm",
                                     "conv1d",
                                     "conv1d.padding",
                                     "conv2d",
                                     "conv2d.padding",
                                     "conv3d",
                                     "conv3d.padding",
                                     "conv_transpose1d",
                                     "conv_transpose2d.input",
                                     "conv_transpose3d.input",
                                     "convolution",
                                     "dot",
                                     "einsum",
                                     "group_norm",
                                     "gru.data",
                                     "gru.input",
                                     "gru_cell",
                                     "instance_norm",
                                     "layer_norm",
                                     "linear",
                                     "lstm.data",
                                     "lstm.input",
                                     "lstm_cell",
                                     "matmul",
                                     "mm",
                                     "mv",
                                     "prelu",
                                     "rms_norm",
                                     "rnn_relu.data",
                                     "rnn_relu.input",
                                     "rnn_relu_cell",
                                     "rnn_tanh.data",
                                     "rnn_tanh.input",
                                     "rnn_tanh_cell",
                                     "scaled_dot_product_attention",
                                     "tensordot"},
                                    layer_in_one_type);
}

void enter_operand_casts(ForwardScope& scope, const OperandRules& rules) {
  scope.enter<DispatchKeyScope>(kCastKey);
  scope.enter<Assignment<const OperandRules*>>(active_rules, &rules);
}

}  // namespace fulmen::detail
