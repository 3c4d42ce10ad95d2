#include <fulmen/backend/device/gpu.h>
#include <fulmen/precision/gradient_use.h>
#include <fulmen/precision/kernels.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

namespace fulmen::detail {
namespace {

using torch::autograd::AutogradMeta;

std::atomic<int> own_backward_passes = 0;
thread_local int own_backward_passes_here = 0;
std::atomic<uint64_t> plain_gradient_count = 0;

// A GPU's backward pass runs on one of autograd's threads, which all runs share.
bool is_in_own_backward() {
  return own_backward_passes_here > 0 || (own_backward_passes > 0 && gpu_count() > 0);
}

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

  void note_read() const {
    use.was_read.store(true, std::memory_order_relaxed);
    if (use.watchers == 0 || !records_norms() || use.norms_before.defined() || !grad_.defined())
      return;
    use.norms_before =
        gradient_and_weight_norms(at::Tensor(Owner::unsafe_reclaim_from_nonowning(owner)), grad_);
  }
  const at::Tensor& grad() const override {
    note_read();
    return grad_;
  }

  at::Tensor& mutable_grad() override {
    note_read();
    if (torch::autograd::get_current_graph_task_id() != -1) {
      use.plain_number.store(is_in_own_backward() ? 0 : ++plain_gradient_count,
                             std::memory_order_relaxed);
    }
    return grad_;
  }

  using Owner = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  c10::TensorImpl* owner = nullptr;
  mutable GradientUse use;
};

}  // namespace

at::Tensor gradient_and_weight_norms(const at::Tensor& parameter, const at::Tensor& gradient) {
  std::vector<at::Tensor> both;
  for (const at::Tensor& tensor : {gradient, parameter}) {
    const at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor.detach();
    both.push_back(values.is_complex() ? values.abs() : values);
  }
  return norms_on_device(both);
}

bool& records_norms() {
  thread_local bool records = true;
  return records;
}

void track_gradient_use(const at::Tensor& parameter) {
  AutogradMeta* old = torch::autograd::impl::get_autograd_meta(parameter);
  if (old != nullptr && typeid(*old) != typeid(AutogradMeta)) return;
  auto tracked = std::make_unique<TrackedMeta>();
  tracked->owner = parameter.unsafeGetTensorImpl();
  if (old != nullptr) tracked->take_over(*old);
  parameter.unsafeGetTensorImpl()->set_autograd_meta(std::move(tracked));
}

GradientUse* gradient_use(const at::Tensor& parameter) {
  c10::AutogradMetaInterface* meta = parameter.unsafeGetTensorImpl()->autograd_meta();
  if (meta == nullptr || typeid(*meta) != typeid(TrackedMeta)) return nullptr;
  return &static_cast<TrackedMeta*>(meta)->use;
}

uint64_t plain_gradients() { return plain_gradient_count; }

OwnBackward::OwnBackward() {
  ++own_backward_passes;
  ++own_backward_passes_here;
}

OwnBackward::~OwnBackward() {
  --own_backward_passes;
  --own_backward_passes_here;
}

}  // namespace fulmen::detail
