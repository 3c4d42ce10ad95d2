#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/interception.h>
#include <fulmen/core/assignment.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <map>
#include <sstream>

namespace fulmen::detail {
namespace {

struct Interception {
  Interceptor* interceptor = nullptr;
  int backward_pass = -1;
};
thread_local Interception interception;

struct Listing {
  Operation::Kind kind;
  bool has_poles;
  /// With all their overloads and their forms in place.
  const char* names;
};

constexpr Listing kListings[] = {
    {Operation::Kind::arithmetic, false,
     "_to_copy add addcmul copy cumprod cumsum dropout feature_dropout hypot ldexp "
     "linalg_vector_norm mul nansum native_dropout norm outer prod rsub square sub sum trace"},
    {Operation::Kind::arithmetic, true,
     "acos acosh addcdiv asin atanh cosh digamma div erfinv exp exp2 expm1 fmod lgamma log log10 "
     "log1p log2 log_softmax logit logsumexp mean pow reciprocal remainder rsqrt sinh softmax sqrt "
     "std tan var xlogy linalg_cholesky linalg_inv linalg_slogdet linalg_solve"},
    {Operation::Kind::unmixed, false,
     "cdist grid_sampler index_add index_copy index_put lerp linalg_cross masked_scatter scatter "
     "scatter_add scatter_reduce"},
    {Operation::Kind::product, false,
     "_sparse_addmm _sparse_mm addbmm addmm addmv addr baddbmm bilinear bmm conv1d conv2d conv3d "
     "conv_transpose1d conv_transpose2d conv_transpose3d convolution dot einsum embedding_bag "
     "linalg_vecdot linear matmul mm mv prelu scaled_dot_product_attention tensordot"},
    {Operation::Kind::recurrent, false,
     "gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell"},
    {Operation::Kind::norm, false, "group_norm layer_norm native_layer_norm rms_norm"},
    {Operation::Kind::batch_norm, false, "batch_norm instance_norm"},
    {Operation::Kind::loss, true,
     "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss "
     "cross_entropy_loss ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss "
     "margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d "
     "nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss"},
    {Operation::Kind::lookup, false, "embedding"}};

struct InterceptingKernel final : c10::OperatorKernel {
  explicit InterceptingKernel(Operation own) : operation(std::move(own)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    Interceptor* interceptor = active_interceptor();
    const c10::impl::ExcludeDispatchKeyGuard only_once(kInterceptionKey);
    // TorchScript keeps other values below the operands.
    if (interceptor == nullptr || stack->size() != op.schema().arguments().size())
      return op.callBoxed(stack);
    interceptor->run(operation, *stack, [&op](Operands& operands) { op.callBoxed(operands); });
  }

  Operation operation;
};

std::shared_ptr<torch::Library> register_interception() {
  std::map<std::string, const Listing*, std::less<>> listed;
  for (const Listing& listing : kListings) {
    std::istringstream names(listing.names);
    for (std::string name; names >> name;) listed["aten::" + name] = &listing;
  }
  std::shared_ptr<torch::Library> library = make_library(kInterceptionKey);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const bool is_in_place = name.name.ends_with('_');
    const auto found = listed.find(
        std::string_view(name.name).substr(0, name.name.size() - (is_in_place ? 1 : 0)));
    const auto op = found != listed.end() ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || std::ranges::any_of(op->schema().arguments(), &c10::Argument::is_out)) continue;
    Operation operation{.name = name.name.substr(name.name.rfind(':') + 1),
                        .kind = found->second->kind,
                        .has_poles = found->second->has_poles,
                        .is_random = op->hasTag(at::Tag::nondeterministic_seeded),
                        .is_in_place = is_in_place,
                        .dtype_place = op->schema().argumentIndexWithName("dtype")};
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(
                      std::make_unique<InterceptingKernel>(std::move(operation))));
  }
  return library;
}

}  // namespace

void intercept(ForwardScope& scope, Interceptor* interceptor) {
  if (interceptor == nullptr) {
    scope.enter<c10::impl::ExcludeDispatchKeyGuard>(kInterceptionKey);
    return;
  }
  static const std::shared_ptr<torch::Library> kKernels = register_interception();
  scope.enter<DispatchKeyScope>(kInterceptionKey);
  scope.enter<Assignment<Interception>>(
      interception, Interception{interceptor, torch::autograd::get_current_graph_task_id()});
}

Interceptor* active_interceptor() {
  const bool is_on = interception.interceptor != nullptr &&
                     !c10::impl::tls_is_dispatch_key_excluded(kInterceptionKey) &&
                     interception.backward_pass == torch::autograd::get_current_graph_task_id();
  return is_on ? interception.interceptor : nullptr;
}

at::Tensor run_fused(const Operation& operation, const std::vector<at::Tensor>& tensors,
                     c10::function_ref<at::Tensor(const std::vector<at::Tensor>&)> kernel) {
  Interceptor* interceptor = active_interceptor();
  if (interceptor == nullptr) return kernel(tensors);
  const c10::impl::ExcludeDispatchKeyGuard only_once(kInterceptionKey);
  Operands operands(tensors.begin(), tensors.end());
  interceptor->run(operation, operands, [&](Operands& given) {
    std::vector<at::Tensor> own;
    own.reserve(given.size());
    for (const c10::IValue& operand : given) own.push_back(operand.toTensor());
    given = {kernel(own)};
  });
  return operands.front().toTensor();
}

}  // namespace fulmen::detail
