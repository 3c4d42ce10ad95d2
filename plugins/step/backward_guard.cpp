#include <fulmen/plugins/step/backward_guard.h>
#include <fulmen/plugins/step/claim.h>
#include <fulmen/plugins/step/linearity_check.h>
#include <fulmen/plugins/step/true_gradient_hooks.h>
#include <fulmen/precision/graph_nodes.h>

#include <algorithm>
#include <cstring>

namespace fulmen::detail {
namespace {

namespace autograd = torch::autograd;

template <class Hook>
void put_back(std::unique_ptr<Hook>& hook) {
  if (auto* own = dynamic_cast<Interposed<Hook>*>(hook.get())) hook = std::move(own->inner);
}

template <class Hook>
void put_back(std::vector<std::unique_ptr<Hook>>& hooks) {
  for (std::unique_ptr<Hook>& hook : hooks) put_back(hook);
  std::erase(hooks, nullptr);
}

// The node of one of LibTorch's operations, as nearly all are.
bool is_generated(const autograd::Node& node) {
  constexpr std::string_view kStart = "N5torch8autograd9generated";
  return std::strncmp(typeid(node).name(), kStart.data(), kStart.size()) == 0;
}

}  // namespace

BackwardGuard::BackwardGuard(const at::Tensor& loss, const Scaling& scaling,
                             const std::vector<NamedParameter>& parameters, DeviceChecks& checks,
                             const Options& options)
    : pass_{.parameters = parameters, .checks = checks, .number = options.pass_number} {
  if (scaling.is_one()) return;
  // Not only those in the graph, since a node may reach others by a backward pass of its own.
  for (const auto& [name, tensor] : parameters) guard_parameter(tensor, options.strategy_has_hooks);
  for_each_node(loss, [this](autograd::Node& node) { guard_node(node); });
  if (!leaves_.empty() || !nodes_.empty()) pass_.scale = scaling.as_tensor();
}

void BackwardGuard::guard_parameter(const at::Tensor& parameter, bool strategy_has_hooks) {
  autograd::AutogradMeta* meta = autograd::impl::get_autograd_meta(parameter);
  if (meta == nullptr || (meta->hooks_.empty() && !meta->post_acc_grad_hooks_)) return;
  leaves_.push_back(parameter);
  const HookPlace place{parameter.device(), parameter};
  for (auto& hook : meta->hooks_) give_true_gradients(hook, place, pass_);
  if (meta->post_acc_grad_hooks_ && !strategy_has_hooks)
    give_true_gradients(meta->post_acc_grad_hooks_, place, pass_);
}

void BackwardGuard::guard_node(autograd::Node& node) {
  const at::Tensor* leaf = leaf_of(node);
  if (leaf != nullptr && !Claim::is_held(*leaf)) {
    leaves_.push_back(*leaf);
    node.tensor_pre_hooks().insert(node.tensor_pre_hooks().begin(), make_unscaling_hook(pass_));
    return;
  }
  // A parameter has its tensor hooks wrapped already.
  const bool has_tensor_hooks = leaf == nullptr && !node.tensor_pre_hooks().empty();
  const bool is_custom = leaf == nullptr && !is_generated(node) && needs_linearity_check(node);
  if (!has_tensor_hooks && !is_custom && node.pre_hooks().empty() && node.post_hooks().empty() &&
      node.retains_grad_hooks().empty())
    return;
  nodes_.push_back(&node);
  const HookPlace place{node.device(), leaf != nullptr ? *leaf : at::Tensor()};
  if (has_tensor_hooks) {
    for (auto& hook : node.tensor_pre_hooks()) give_true_gradients(hook, place, pass_);
  }
  for (auto& [output, hook] : node.retains_grad_hooks()) give_true_gradients(hook, place, pass_);
  for (auto& hook : node.pre_hooks()) give_true_gradients(hook, place, pass_);
  for (auto& hook : node.post_hooks()) give_true_gradients(hook, place, pass_);
  if (is_custom) add_linearity_check(node, pass_);
}

BackwardGuard::~BackwardGuard() {
  for (const at::Tensor& leaf : leaves_) {
    put_back(autograd::impl::hooks(leaf));
    put_back(autograd::impl::post_acc_grad_hooks(leaf));
  }
  for (autograd::Node* node : nodes_) {
    put_back(node->tensor_pre_hooks());
    for (auto& [output, hook] : node->retains_grad_hooks()) put_back(hook);
    put_back(node->pre_hooks());
    put_back(node->post_hooks());
  }
}

void drop_overflows_of_other_leaves(const at::Tensor& loss) {
  for_each_node(loss, [](const autograd::Node& node) {
    const at::Tensor* leaf = leaf_of(node);
    if (leaf != nullptr && !Claim::is_held(*leaf) && leaf->grad().defined() &&
        nan_unless_finite(leaf->grad()).item<float>() != 0)
      leaf->mutable_grad().reset();
  });
}

bool was_computed_without_autocast(const at::Tensor& loss) {
  bool has_product = false;
  bool has_16_bits = false;
  for_each_node(loss, [&](const autograd::Node& node) {
    if (node.num_inputs() == 0) return;
    const at::ScalarType type = c10::typeMetaToScalarType(node.input_metadata(0).dtype());
    has_16_bits = has_16_bits || c10::isReducedFloatingType(type);
    if (has_product || type != at::kFloat) return;
    const std::string name = node.name();
    for (const char* kind : {"MmBackward", "mmBackward", "Conv", "Linear", "Attention", "Rnn"})
      has_product = has_product || name.find(kind) != std::string::npos;
  });
  return has_product && !has_16_bits;
}

}  // namespace fulmen::detail
