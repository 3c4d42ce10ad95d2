#include <ATen/ops/embedding_sparse_backward.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/tied_embedding.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace fulmen::detail {
namespace {

// The number of a backward pass, and the node that gets a dense gradient in it.
using DenseGradient = std::pair<int, const torch::autograd::Node*>;
thread_local DenseGradient last_dense_gradient;

}  // namespace

at::Tensor with_late_gradient(const at::Tensor& weight) {
  at::Tensor alias = weight.alias();
  if (alias.grad_fn()) alias.grad_fn()->set_sequence_nr(0);
  return alias;
}

void note_dense_gradient(const at::Tensor& weight, const at::Tensor& loss) {
  if (!weight.requires_grad() || !weight.is_leaf() || !loss.requires_grad()) return;
  const torch::autograd::Node* node = torch::autograd::impl::gradient_edge(weight).function.get();
  loss.register_hook([node](const at::Tensor& /*gradient*/) {
    last_dense_gradient = {torch::autograd::get_current_graph_task_id(), node};
  });
}

at::Tensor fast_embedding_backward(const at::Tensor& upstream, const at::Tensor& indices,
                                   int64_t rows, int64_t padding_index, bool scales_by_frequency,
                                   bool /*is_sparse*/) {
  const auto node = torch::autograd::get_current_node();
  if (!node || node->num_outputs() != 1 || c10::GradMode::is_enabled() || scales_by_frequency ||
      !is_plain_float32(upstream) ||
      last_dense_gradient != DenseGradient(torch::autograd::get_current_graph_task_id(),
                                           node->next_edge(0).function.get()))
    return {};
  return at::embedding_sparse_backward(upstream, indices, rows, padding_index, false);
}

}  // namespace fulmen::detail
