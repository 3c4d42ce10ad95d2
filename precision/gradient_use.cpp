#include <fulmen/precision/gradient_use.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

namespace fulmen::detail {
namespace {

using torch::autograd::AutogradMeta;

// Not by thread, since a GPU's backward pass runs on one of autograd's.
std::atomic<int> own_backward_passes = 0;
std::atomic<uint64_t> plain_gradient_count = 0;

// A tensor reaches its gradient through these two virtual functions.
struct TrackedMeta final : AutogradMeta {
  void take_over(AutogradMeta& old) {
    name_ = std::move(old.name_);
    grad_ = std::move(old.grad_);
    grad_fn_ = std::move(old.grad_fn_);
    grad_accumulator_ = std::move(old.grad_accumulator_);
    fw_grad_ = std::move(old.fw_grad_);
    hooks_ = std::move(old.hooks_);
    cpp_hooks_list_ = std::move(old.cpp_hooks_list_);
    post_acc_grad_hooks_ = std::move(old.post_acc_grad_hooks_);
    requires_grad_ = old.requires_grad_;
    retains_grad_ = old.retains_grad_;
    output_nr_ = old.output_nr_;
    grad_dtype_ = old.grad_dtype_;
    allow_grad_dtype_mismatch_ = old.allow_grad_dtype_mismatch_;
  }

  const at::Tensor& grad() const override {
    use.was_read.store(true, std::memory_order_relaxed);
    return grad_;
  }

  at::Tensor& mutable_grad() override {
    use.was_read.store(true, std::memory_order_relaxed);
    if (torch::autograd::get_current_graph_task_id() != -1) {
      use.plain_number.store(own_backward_passes > 0 ? 0 : ++plain_gradient_count,
                             std::memory_order_relaxed);
    }
    return grad_;
  }

  mutable GradientUse use;
};

}  // namespace

void track_gradient_use(const at::Tensor& parameter) {
  AutogradMeta* old = torch::autograd::impl::get_autograd_meta(parameter);
  if (old != nullptr && typeid(*old) != typeid(AutogradMeta)) return;
  auto tracked = std::make_unique<TrackedMeta>();
  if (old != nullptr) tracked->take_over(*old);
  parameter.unsafeGetTensorImpl()->set_autograd_meta(std::move(tracked));
}

GradientUse* gradient_use(const at::Tensor& parameter) {
  c10::AutogradMetaInterface* meta = parameter.unsafeGetTensorImpl()->autograd_meta();
  if (meta == nullptr || typeid(*meta) != typeid(TrackedMeta)) return nullptr;
  return &static_cast<TrackedMeta*>(meta)->use;
}

uint64_t plain_gradients() { return plain_gradient_count; }

OwnBackward::OwnBackward() { ++own_backward_passes; }
OwnBackward::~OwnBackward() { --own_backward_passes; }

}  // namespace fulmen::detail
