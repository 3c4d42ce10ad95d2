#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <fulmen/core/text.h>
#include <fulmen/precision/flat_values.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/master_weights.h>
#include <torch/nn/module.h>

namespace fulmen::detail {
namespace {

bool is_batch_norm(const torch::nn::Module& module) {
  // The buffer catches a user's subclass; the name catches a layer that tracks no statistics.
  return module.named_buffers(/*recurse=*/false).contains("running_var") ||
         class_name(typeid(module)).starts_with("BatchNorm");
}

}  // namespace

void MasterWeights::cast(const torch::nn::Module& model) {
  if (!settings_.weights) return;
  const bool kept = settings_.keep_batchnorm_fp32 && is_batch_norm(model);
  for (const auto& tensors :
       {model.parameters(/*recurse=*/false), model.buffers(/*recurse=*/false)}) {
    for (const at::Tensor& tensor : tensors)
      cast_tensor(tensor, kept ? at::kFloat : *settings_.weights);
  }
  for (const auto& child : model.children()) cast(*child);
}

void MasterWeights::cast_tensor(const at::Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined() || !tensor.is_floating_point()) return;
  if (settings_.master_weights && c10::isReducedFloatingType(type)) {
    pairs_.try_emplace(tensor.unsafeGetTensorImpl(),
                       Pair{tensor, tensor.variable_data().to(at::kFloat)});
  }
  if (tensor.scalar_type() == type) return;
  tensor.set_data(tensor.variable_data().to(type));
  tensor.mutable_grad().reset();
}

void MasterWeights::release() {
  for (const auto& [identity, pair] : pairs_) pair.tensor.set_data(precise(pair.tensor));
  pairs_.clear();
}

const at::Tensor* MasterWeights::master_of(const at::Tensor& tensor) const {
  if (!c10::isReducedFloatingType(tensor.scalar_type())) return nullptr;
  const auto found = pairs_.find(tensor.unsafeGetTensorImpl());
  return found != pairs_.end() ? &found->second.master : nullptr;
}

at::Tensor MasterWeights::precise(const at::Tensor& tensor) const {
  const at::Tensor* found = master_of(tensor);
  if (found == nullptr) return tensor;
  // What changed the 16-bit values between steps, such as a hook that clamps them, must not be
  // lost.
  const at::Tensor& master = *found;
  const at::Tensor narrow = tensor.variable_data();
  if (master.sizes() != narrow.sizes()) {
    master.set_data(narrow.to(at::kFloat));
  } else if (is_flat(narrow) && same_layout(narrow, master)) {
    const FlatValues values(narrow);
    float* masters = master.data_ptr<float>();
    at::parallel_for(0, narrow.numel(), 32768, [&](int64_t begin, int64_t end) {
      adopt_changes(values.from(begin), masters + begin, end - begin);
    });
  } else {
    master.copy_(at::where(master.to(narrow.scalar_type()).eq(narrow), master, narrow));
  }
  return master;
}

bool MasterWeights::steps_in_float32(const at::Tensor& tensor) const {
  const at::ScalarType type = tensor.scalar_type();
  return type == at::kHalf ||
         (type == at::kBFloat16 && (settings_.master_weights || settings_.stochastic_rounding));
}

void MasterWeights::widen_gradient(const at::Tensor& tensor) const {
  if (!c10::isReducedFloatingType(tensor.scalar_type())) return;
  at::Tensor& gradient = tensor.mutable_grad();
  // LibTorch cannot add sparse 16-bit tensors.
  if (gradient.defined() && (steps_in_float32(tensor) || gradient.is_sparse()))
    gradient = converted(gradient, at::kFloat);
}

Float32View::Float32View(const MasterWeights& masters, const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!masters.steps_in_float32(tensor)) continue;
    swaps_.push_back({tensor, tensor.variable_data()});
    tensor.set_data(masters.precise(tensor).variable_data().to(at::kFloat));
  }
}

Float32View::~Float32View() {
  for (const auto& [tensor, narrow] : swaps_) {
    narrow.copy_(tensor.variable_data());
    tensor.set_data(narrow);
  }
}

void Float32View::round_stochastically(uint64_t seed) const {
  // A generator of its own, so that dropout draws the same numbers in every precision.
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  constexpr int32_t kDropped = 1 << 16;
  for (const auto& [tensor, narrow] : swaps_) {
    if (narrow.scalar_type() != at::kBFloat16) continue;
    // bfloat16 is float32's upper half: add noise to the lower half, then cut it off.
    const at::Tensor bits = tensor.variable_data().view(at::kInt);
    const at::Tensor noise =
        at::randint(kDropped, bits.sizes(), generator, at::kInt).to(bits.device());
    bits.add_(noise).bitwise_and_(-kDropped);
  }
}

}  // namespace fulmen::detail
