#include <ATen/autocast_mode.h>
#include <fulmen/backend/cuda_rules.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/recurrent_layers.h>
#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

enum class Rule : uint8_t {
  lower_precision,
  float32,
  /// The operation is asked for a float32 result, unless its caller has chosen a type.
  float32_result,
  widest,
  recurrent,
  refused,
  /// Only the CPU's autocast has a rule for it.
  none,
};

// Autocast leaves float64 alone.
bool is_eligible(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

void cast_operands(const c10::OperatorHandle& op, torch::jit::Stack& stack, at::ScalarType type) {
  change_operands(op, stack, [type](const at::Tensor& tensor) {
    return is_eligible(tensor) ? tensor.to(type) : tensor;
  });
}

at::ScalarType widest_type(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  at::ScalarType type = at::autocast::get_autocast_dtype(c10::kCPU);
  change_operands(op, stack, [&](const at::Tensor& tensor) {
    if (tensor.scalar_type() == at::kFloat) type = at::kFloat;
    return tensor;
  });
  return type;
}

void ask_for_float32(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto arguments = stack.end() - std::ssize(op.schema().arguments());
  c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && is_eligible(arguments->toTensor())) dtype = at::kFloat;
}

// The operations that it is made of still meet the rules.
void call_without_cast(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::AutocastCPU);
  const torch::jit::Stack arguments = *stack;
  try {
    op.redispatchBoxed(keys & kBelow, stack);
  } catch (const c10::NotImplementedError&) {
    // CUDA has 16-bit kernels that the CPU lacks. Those compute in float32 and round the result.
    *stack = arguments;
    const at::ScalarType type = widest_type(op, *stack);
    cast_operands(op, *stack, at::kFloat);
    op.redispatchBoxed(keys & kBelow, stack);
    change_tensors(*stack, op.schema().returns().size(),
                   [type](const at::Tensor& result) { return result.to(type); });
  }
}

template <Rule rule>
void follow(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // A part of the model may have turned autocast off.
  const bool is_on = at::autocast::is_autocast_enabled(c10::kCPU);
  if (is_on && rule == Rule::none) {
    call_without_cast(op, keys, stack);
    return;
  }
  if (is_on && rule == Rule::refused) {
    throw Error(
        "binary_cross_entropy is refused by CUDA's autocast, since its gradients can outgrow "
        "float16. Leave the sigmoid out, and use binary_cross_entropy_with_logits.");
  }
  const c10::impl::ExcludeDispatchKeyGuard only_once(
      c10::DispatchKeySet({kCudaRulesKey, c10::DispatchKey::AutocastCPU}));
  if (is_on && rule == Rule::lower_precision)
    cast_operands(op, *stack, at::autocast::get_autocast_dtype(c10::kCPU));
  if (is_on && rule == Rule::float32) cast_operands(op, *stack, at::kFloat);
  if (is_on && rule == Rule::float32_result) ask_for_float32(op, *stack);
  if (is_on && rule == Rule::widest) cast_operands(op, *stack, widest_type(op, *stack));
  if (is_on && rule == Rule::recurrent)
    cast_operands(op, *stack,
                  type_of_recurrent_layers(at::autocast::get_autocast_dtype(c10::kCPU)));
  op.callBoxed(stack);
}

std::vector<std::string> with_only_a_cpu_rule() {
  std::vector<std::string> names;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = dispatcher.findOp(name).value();
    if (name.getNamespace() == "aten" && !op.hasKernelForDispatchKey(kCudaRulesKey) &&
        op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU))
      names.push_back(c10::toString(name));
  }
  return names;
}

template <Rule rule>
Registration rule_for(const std::vector<std::string>& operators) {
  return {kCudaRulesKey, operators, follow<rule>};
}

}  // namespace

// The lists are those of the LibTorch that fulmen is built with.
#define FULMEN_OPERATION(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
#define FULMEN_REDISPATCHED(function, name, ...) name,

void install_cuda_rules() {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): a name and its overload are joined.
  static const std::array kRules = {
      rule_for<Rule::lower_precision>({AT_FORALL_LOWER_PRECISION_FP(FULMEN_OPERATION)}),
      rule_for<Rule::float32>({AT_FORALL_FP32(FULMEN_OPERATION)}),
      rule_for<Rule::float32>({AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(FULMEN_REDISPATCHED)}),
      rule_for<Rule::float32_result>({AT_FORALL_FP32_SET_OPT_DTYPE(FULMEN_OPERATION)}),
      rule_for<Rule::widest>({AT_FORALL_PROMOTE(FULMEN_OPERATION)}),
      rule_for<Rule::refused>({"binary_cross_entropy"}),
      rule_for<Rule::recurrent>({kRecurrentLayers.begin(), kRecurrentLayers.end()}),
      rule_for<Rule::none>(with_only_a_cpu_rule())};
  // NOLINTEND(bugprone-suspicious-missing-comma)
}

#undef FULMEN_OPERATION
#undef FULMEN_REDISPATCHED

void enter_cuda_rules(ForwardScope& scope) { scope.enter<DispatchKeyScope>(kCudaRulesKey); }

}  // namespace fulmen::detail
