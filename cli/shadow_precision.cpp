#include <ATen/ops/where.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/cli/shadow_precision.h>
#include <fulmen/precision/finiteness.h>
#include <fulmen/precision/named_tensors.h>
#include <fulmen/precision/operand_types.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/module.h>

namespace fulmen::detail {
namespace {

// Half of the smallest value above 0; for fp8, as a share of the tensor's largest.
constexpr double kFloat16Flush = 0x1p-25;
constexpr double kE4m3Flush = 0x1p-10 / 448;
constexpr double kE5m2Flush = 0x1p-17 / 57344;
constexpr double kLargestFloat16 = 65504;

// In float64, and with 0 in place of masks: -1e9 means the same whatever it is rounded to.
at::Tensor unmasked(const at::Tensor& values, const at::Tensor& exact) {
  const at::Tensor dense = exact.detach().to_dense();
  return at::where(dense.gt(-1e8) & dense.isfinite(), values.detach().to_dense().to(at::kDouble),
                   0);
}

double largest_in(const at::Tensor& exact) { return ValueRange(unmasked(exact, exact)).largest(); }

double relative_error(const at::Tensor& values, const at::Tensor& exact) {
  const at::Tensor wanted = unmasked(exact, exact);
  const auto size = wanted.norm().item<double>();
  const auto error = unmasked(values, exact).sub_(wanted).norm().item<double>();
  if (!std::isfinite(error)) return HUGE_VAL;
  return size > 0 ? error / size : 0;
}

double share_below(const at::Tensor& exact, double limit) {
  const at::Tensor sizes = unmasked(exact, exact).abs_();
  const auto count = sizes.gt(0).sum().item<double>();
  return count > 0 ? (sizes.gt(0) & sizes.le(limit)).sum().item<double>() / count : 0;
}

std::vector<at::Tensor> gradients_of(const at::Tensor& result,
                                     const std::vector<at::Tensor>& leaves,
                                     const at::Tensor& upstream) {
  return torch::autograd::grad({result}, leaves, {upstream.to(result.scalar_type())},
                               /*retain_graph=*/false, /*create_graph=*/false,
                               /*allow_unused=*/true);
}

}  // namespace

void ShadowPrecision::attach(torch::nn::Module& module) {
  const PrecisionSettings& settings = settings_of(*plugin_);
  if (settings.has_16_bit_weights()) narrow_ = settings.cast.weights;
  // It finds fp8's layers, and casts nothing.
  if (settings.float8) plugin_->convert_module(module);
  for (const at::Tensor& weight : tensors_named_by(module, settings.fp8_exclude, "amp.fp8_exclude"))
    not_in_float8_.insert(identity_of(weight));
  kept_.attach(module, settings.cast.keep_fp32);
  for (const at::Tensor& weight : module.parameters()) mark(weight, narrow_.value_or(at::kFloat));
  for (const auto& tensors : {module.buffers(), tensors_of_batch_norms(module)}) {
    for (const at::Tensor& tensor : tensors) mark(tensor, at::kFloat);
  }
  of_weights_ = std::exchange(of_batch_, {});
}

void ShadowPrecision::begin_batch(const Batch& batch) {
  of_batch_.clear();
  pending_.clear();
  layer_ = &kept_.layers().inputs();
  latest_type_ = narrow_.value_or(at::kFloat);
  for (const auto& [name, tensor] : batch)
    mark(tensor, plugin_->converts_input(name) ? latest_type_ : at::kFloat);
}

void ShadowPrecision::mark(const at::Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  of_batch_.insert_or_assign(storage_of(tensor),
                             Shadow{tensor.storage().getWeakStorageImpl(), type, layer_});
}

const ShadowPrecision::Shadow* ShadowPrecision::shadow_of(const at::Tensor& tensor) const {
  for (const auto* shadows : {&of_weights_, &of_batch_}) {
    if (const auto found = shadows->find(storage_of(tensor)); found != shadows->end())
      return &found->second;
  }
  return nullptr;
}

// An activation that no operation here has made, such as a ReLU's, mostly follows the latest one.
at::ScalarType ShadowPrecision::type_of(const at::Tensor& tensor) const {
  if (const Shadow* shadow = shadow_of(tensor)) return shadow->type;
  return tensor.requires_grad() ? latest_type_ : at::kFloat;
}

ShadowPrecision::Twin ShadowPrecision::twin_of(const Call& call, bool is_exact, bool is_kept) {
  const c10::AutoGradMode mode(call.gradient != nullptr);
  Twin twin;
  Operands operands = call.operands;
  change_tensors(operands, operands.size(), [&](const at::Tensor& tensor) {
    if (tensor.scalar_type() != at::kFloat) return tensor;
    at::Tensor own = tensor.detach();
    if (call.gradient && tensor.requires_grad()) twin.leaves.push_back(own.requires_grad_());
    return is_exact || is_kept ? own : own.to(type_of(tensor));
  });
  ForwardScope scope(call.result.device());
  if (!is_exact && !is_kept) plugin_->enter_forward(scope);
  const auto compute = [&](Operands& given) { given = {call.compute(given)}; };
  compute_by_rules(call.operation, operands, compute, {narrow_, /*has_float32_layers=*/true});
  twin.result = operands.front().toTensor();
  return twin;
}

bool ShadowPrecision::is_in_float8(const Call& call) {
  bool found = false;
  if (call.operation.kind != Operation::Kind::product || !settings_of(*plugin_).float8)
    return found;
  for_each_float(call.operands, [&](const at::Tensor& operand) {
    found = found || (operand.dim() == 2 && kept_.layers().of(operand) != nullptr &&
                      !not_in_float8_.contains(identity_of(operand)));
  });
  return found;
}

void ShadowPrecision::measure_range(const Call& call, at::ScalarType type, bool is_float8,
                                    LayerError& error) {
  const double limit = type == at::kHalf ? kLargestFloat16 : std::numeric_limits<float>::max();
  const double flush = type == at::kHalf ? kFloat16Flush : 0;
  const auto measure = [&](const at::Tensor& exact, bool in_float8) {
    const double largest = largest_in(exact);
    error.headroom = std::min(error.headroom, std::log2(limit / largest));
    error.underflow =
        std::max(error.underflow, share_below(exact, in_float8 ? largest * kE4m3Flush : flush));
  };
  measure(call.result, /*in_float8=*/false);
  if (call.operation.kind != Operation::Kind::product) return;
  // A product rounds its operands too. An input in 16 bits counts for the layer that has made it.
  for_each_float(call.operands, [&](const at::Tensor& operand) {
    const bool is_rounded_here =
        is_float8 || type_of(operand) == at::kFloat || kept_.layers().of(operand) != nullptr;
    if (operand.dim() > 1 && is_rounded_here) measure(operand, is_float8);
  });
}

void ShadowPrecision::follow(const Call& call) {
  using enum Operation::Kind;
  const Operation& operation = call.operation;
  const Layer* own = kept_.layers().of(call.operands);
  const Layer* blamed = own != nullptr ? own : layer_;
  // What a norm makes of a rounded input is the fault of the layer that has rounded it.
  if (operation.kind == norm || operation.kind == batch_norm) {
    const Shadow* input = shadow_of(call.operands.front().toTensor());
    blamed = input != nullptr && input->producer != nullptr ? input->producer : layer_;
  }
  if (own != nullptr) layer_ = own;
  const bool is_kept = (is_outside_autocast && !narrow_) || layer_->float32_from == 0 ||
                       kept_.names_one_of(call.operands);
  Twin shadow = twin_of(call, /*is_exact=*/false, is_kept);
  if (!shadow.result.defined()) return;
  const at::ScalarType type = shadow.result.scalar_type();

  LayerError error{name_, blamed->name, operation.name, relative_error(shadow.result, call.result)};
  const bool is_float8 = !is_kept && is_in_float8(call);
  if (c10::isReducedFloatingType(type)) measure_range(call, type, is_float8, error);
  record(error);
  mark(operation.is_in_place ? call.operands.front().toTensor() : call.result, type);
  if (call.result.requires_grad()) latest_type_ = type;
  if (call.gradient && shadow.result.requires_grad()) {
    pending_.push_back({twin_of(call, /*is_exact=*/true, is_kept),
                        std::move(shadow),
                        call.gradient,
                        {name_, blamed->name, operation.name},
                        is_float8});
  }
}

// The one that a dynamic scale would come down to.
double ShadowPrecision::loss_scale(double largest_gradient) const {
  const ScalerSettings& scaler = settings_of(*plugin_).scaler;
  if (!scaler.dynamic) return scaler.init_scale;
  const double fitting = std::exp2(std::floor(std::log2(kLargestFloat16 / largest_gradient)));
  return std::clamp(fitting, scaler.min_scale, scaler.init_scale);
}

void ShadowPrecision::compare_gradients() {
  std::erase_if(pending_, [](const Pending& call) { return !call.gradient->defined(); });
  std::vector<std::vector<at::Tensor>> exact;
  double largest = 0;
  for (Pending& call : pending_) {
    const Twin twin = std::move(call.exact);
    exact.push_back(gradients_of(twin.result, twin.leaves, *call.gradient));
    if (call.shadow.result.scalar_type() == at::kFloat) continue;
    largest = std::max(largest, largest_in(*call.gradient));
    for (const at::Tensor& gradient : exact.back()) {
      if (gradient.defined()) largest = std::max(largest, largest_in(gradient));
    }
  }
  const double scale = loss_scale(largest);
  for (size_t index = 0; index < pending_.size(); ++index) {
    Pending& call = pending_[index];
    const at::Tensor upstream = call.gradient->mul(scale);
    const std::vector<at::Tensor> found =
        gradients_of(call.shadow.result, call.shadow.leaves, upstream);
    for (size_t leaf = 0; leaf < found.size(); ++leaf) {
      const at::Tensor& wanted = exact[index][leaf];
      // A bias's gradient may be a sum that cancels to nothing but rounding, as before a norm.
      if (!wanted.defined() || !found[leaf].defined() || wanted.dim() < 2) continue;
      call.error.gradient_error =
          std::max(call.error.gradient_error, relative_error(found[leaf].div(scale), wanted));
    }
    if (call.is_float8)
      call.error.underflow = share_below(upstream, largest_in(upstream) * kE5m2Flush);
    if (call.shadow.result.scalar_type() == at::kHalf)
      call.error.underflow = share_below(upstream, kFloat16Flush);
    record(call.error);
  }
  pending_.clear();
}

void ShadowPrecision::record(const LayerError& error) {
  LayerError& worst = errors_.try_emplace(error.layer, error).first->second;
  if (error.risk() > worst.risk()) worst.operation = error.operation;
  worst.output_error = std::max(worst.output_error, error.output_error);
  worst.gradient_error = std::max(worst.gradient_error, error.gradient_error);
  worst.headroom = std::min(worst.headroom, error.headroom);
  worst.underflow = std::max(worst.underflow, error.underflow);
}

std::vector<LayerError> ShadowPrecision::ranking() const {
  std::vector<LayerError> errors;
  errors.reserve(errors_.size());
  for (const auto& [name, error] : errors_) errors.push_back(error);
  // An overflow also spoils the layer that reads it, but that has headroom of its own.
  std::ranges::stable_sort(errors, std::greater(), [](const LayerError& error) {
    return std::pair(error.risk(), -error.headroom);
  });
  return errors;
}

}  // namespace fulmen::detail
