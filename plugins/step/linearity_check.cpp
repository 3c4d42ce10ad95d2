#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/random.h>
#include <fulmen/plugins/linear_backward.h>
#include <fulmen/plugins/step/linearity_check.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/scaled_gradient_guard.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <cmath>
#include <typeindex>
#include <unordered_set>

namespace fulmen::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// The factor is a power of two, so a linear function gives the same digits, unless its sums have no
// fixed order or float16 underflows.
constexpr double kLinearTolerance = 1e-3;
constexpr double kFloat16Tolerance = 1e-2;
constexpr double kFloat16Step = 0x1p-24;
// Values of this size, and those well below, keep all their digits in float16.
constexpr double kSafeInFloat16 = 0x1p-8;

std::mutex linear_nodes_mutex;
std::unordered_set<std::type_index>& linear_nodes() {
  static std::unordered_set<std::type_index> nodes;
  return nodes;
}

// An operation in place on a view has its node inside one of LibTorch's.
const std::type_info& innermost_type(const autograd::Node& node) {
  if (typeid(node) != typeid(autograd::CopySlices)) return typeid(node);
  const autograd::Node* inner = static_cast<const autograd::CopySlices&>(node).fn.get();
  return inner != nullptr ? typeid(*inner) : typeid(node);
}

std::string nonlinear_message(const std::type_info& node) {
  std::string name = c10::demangle(node.name());
  if (constexpr std::string_view kWrap = "torch::autograd::CppNode<"; name.starts_with(kWrap))
    name = name.substr(kWrap.size(), name.size() - kWrap.size() - (name.ends_with(" >") ? 2 : 1));
  if (const size_t scope = name.rfind("::", name.find('<')); scope != std::string::npos)
    name.erase(0, scope + 2);
  return fmt::format(
      "{}::backward is not linear in its gradient, which is multiplied by the loss scale. Move a "
      "clamp, a sign, a normalization or noise to a tensor's register_hook, which sees true "
      "gradients, or use bf16-mixed.",
      name);
}

bool is_float16(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kHalf;
}

at::Tensor times(const at::Tensor& gradient, const at::Tensor& factor) {
  if (!gradient.defined()) return gradient;
  return widened(gradient).mul(factor.to(gradient.device())).to(gradient.scalar_type());
}

at::Tensor dense(const at::Tensor& gradient) { return widened(gradient.detach()).to_dense(); }
at::Tensor size_of(const at::Tensor& values) { return norms_on_device({values})[0]; }

// The root of the mean square, or infinity if all values are 0.
at::Tensor typical_size(const variable_list& gradients, const at::Tensor& zero) {
  at::Tensor squares = zero;
  int64_t count = 1;
  for (const at::Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    squares = squares.add(size_of(dense(gradient)).square().to(zero.device()));
    count += gradient.numel();
  }
  return squares.div(count).sqrt().masked_fill(squares.eq(0), HUGE_VAL);
}

// Keeps what the node is about to get, since it may write to that.
struct BeforeNode final : Interposed<autograd::FunctionPreHook> {
  BeforeNode(ScaledPass& shared, c10::Device where) : Interposed(shared, nullptr), device(where) {}

  variable_list operator()(const variable_list& gradients) override {
    inputs = gradients;
    for (at::Tensor& input : inputs) input = input.defined() ? input.detach().clone() : input;
    random = random_state(device);
    hook_calls = pass->hook_calls;
    parameters.emplace(pass->parameters, ScaledGradientGuard::Depth::sampled);
    return gradients;
  }

  // As a hand-written checkpoint does, by a backward pass of its own. That must not happen twice.
  bool has_reached_parameters() const {
    return hook_calls != pass->hook_calls || parameters->first_misuse().has_value();
  }

  c10::Device device;
  variable_list inputs;
  State random;
  int64_t hook_calls = 0;
  std::optional<ScaledGradientGuard> parameters;
};

class AfterNode final : public Interposed<autograd::FunctionPostHook> {
 public:
  AfterNode(autograd::Node& node, BeforeNode& before)
      : Interposed(*before.pass, nullptr), node_(&node), before_(&before) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    const variable_list inputs = std::exchange(before_->inputs, {});
    const auto some = std::ranges::find_if(inputs, &at::Tensor::defined);
    if (some == inputs.end()) return outputs;
    at::Tensor zero = nan_unless_finite(*some);
    for (const at::Tensor& input : std::span(some + 1, inputs.end())) {
      if (input.defined()) zero = zero.add(nan_unless_finite(input).to(zero.device()));
    }
    // The node must not hide an overflow. These are also copies, which its second run cannot reach.
    variable_list results = outputs;
    for (at::Tensor& result : results) result = times(result, zero.add(1));
    const bool runs_once = before_->has_reached_parameters();
    before_->parameters.reset();
    if (!runs_once) compare(inputs, results, zero.to(at::kDouble));
    return results;
  }

 private:
  // After an overflow `zero` is NaN, and so is all that follows from it. No comparison holds then.
  void compare(variable_list inputs, const variable_list& results, const at::Tensor& zero) const {
    at::Tensor factor = zero.sub(pass->scale_on(zero.device()).log2().round()).exp2();
    at::Tensor tolerance = zero.add(kLinearTolerance);
    at::Tensor underflow = zero;
    if (std::ranges::any_of(inputs, is_float16) || std::ranges::any_of(results, is_float16)) {
      // As near to the true size as float16 allows.
      const at::Tensor size = typical_size(inputs, zero).minimum(typical_size(results, zero));
      factor = factor.maximum(size.div(kSafeInFloat16).log2().floor().neg().exp2()).clamp_max(0.5);
      underflow = factor.reciprocal().mul(kFloat16Step);
      tolerance = underflow.div(size).mul(64).add(kFloat16Tolerance);
    }
    for (at::Tensor& input : inputs) input = times(input, factor);
    const variable_list again = run_again(std::move(inputs));
    at::Tensor differs = zero.gt(0);
    for (size_t index = 0; index < std::min(results.size(), again.size()); ++index) {
      if (!node_->should_compute_output(index)) continue;
      const at::Tensor& first = results[index];
      if (!first.defined() && !again[index].defined()) continue;
      at::Tensor second = again[index].defined() ? times(dense(again[index]), factor.reciprocal())
                                                 : dense(first).mul(0);
      // Autograd has summed the first over any dimension that was broadcast.
      if (first.defined()) second = second.to(first.device()).sum_to_size(first.sizes());
      const at::Tensor error = size_of(first.defined() ? second.sub(dense(first)) : second);
      const at::Tensor allowed = tolerance.mul(size_of(second).to(zero.device()))
                                     .add(underflow, std::sqrt(second.numel()));
      differs = differs.logical_or(error.to(zero.device()).gt(allowed));
    }
    pass->checks.fail_if(differs,
                         [type = &innermost_type(*node_)] { return nonlinear_message(*type); });
  }

  // With the same random numbers. Empty if the node cannot run twice, as when it has used up a
  // tensor that it saved.
  variable_list run_again(variable_list inputs) const {
    const c10::Device device = before_->device;
    const auto go_on = c10::make_scope_exit(
        [device, random = random_state(device)] { restore_random_state(random, device); });
    restore_random_state(before_->random, device);
    try {
      return (*node_)(std::move(inputs));
    } catch (const std::exception&) {
      return {};
    }
  }

  autograd::Node* node_;
  BeforeNode* before_;
};

}  // namespace

void assume_linear(const std::type_info& node) {
  const std::scoped_lock lock(linear_nodes_mutex);
  linear_nodes().emplace(node);
}

bool needs_linearity_check(const autograd::Node& node) {
  const std::type_info& type = innermost_type(node);
  // By mangled names, which cost nothing to get: LibTorch's nodes and fulmen's are linear.
  std::string_view name = type.name();
  if (constexpr std::string_view kWrap = "N5torch8autograd7CppNodeI"; name.starts_with(kWrap))
    name.remove_prefix(kWrap.size());
  if (name.starts_with("N5torch") || name.starts_with("N6fulmen6detail")) return false;
  const std::scoped_lock lock(linear_nodes_mutex);
  return !linear_nodes().contains(type);
}

void add_linearity_check(autograd::Node& node, ScaledPass& pass) {
  if (!pass.may_read_gradients(node.device())) return;
  auto before = std::make_unique<BeforeNode>(pass, node.device());
  // Next to the node, inside any hooks of the user's.
  node.post_hooks().insert(node.post_hooks().begin(), std::make_unique<AfterNode>(node, *before));
  node.add_pre_hook(std::move(before));
}

}  // namespace fulmen::detail
