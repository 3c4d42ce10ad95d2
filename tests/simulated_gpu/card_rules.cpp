#include "simulated_gpu/card_rules.h"

#include <ATen/Context.h>

#include "simulated_gpu/host_twins.h"
#include "simulated_gpu/runtime.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::simulated {
namespace {

bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

at::ScalarType type_of(const c10::IValue& value) { return value.toTensor().scalar_type(); }

bool has_same_layout(const at::Tensor& a, const at::Tensor& b) {
  return (a.is_contiguous() && b.is_contiguous()) ||
         (a.strides() == b.strides() && a.is_non_overlapping_and_dense());
}

}  // namespace

std::string base_name(const c10::OperatorHandle& op) {
  std::string name = op.schema().name().substr(std::strlen("aten::"));
  if (name.starts_with("__")) return name.substr(name[2] == 'i' ? 3 : 2, std::strlen("lshift"));
  if (name.ends_with('_')) name.pop_back();
  return name;
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

CardRules::CardRules(const c10::OperatorHandle& op)
    : schema_(&op.schema()),
      name_(base_name(op)),
      takes_cpu_scalars_(
          (op.hasTag(at::Tag::pointwise) && name_ != "equal") ||
          is_among(name_, {"_index_put_impl", "copysign", "eq", "fill", "floor_divide", "ge", "gt",
                           "index_fill", "le", "lt", "masked_fill", "ne", "rsub", "where"})),
      takes_indices_(is_among(name_, {"index", "_index_put_impl"})) {}

c10::Device CardRules::apply(Arguments arguments) const {
  const c10::Device device = common_device(arguments);
  check_types(arguments);
  if (is_among(name_, {"_fused_adam", "_fused_adamw", "_fused_sgd"}))
    check_fused_optimizer(arguments);
  check_determinism(arguments);
  if (waits(arguments))
    Timeline::instance().wait_for_all(name_ == "_local_scalar_dense" ? "item" : name_);
  return device;
}

c10::Device CardRules::common_device(Arguments arguments) const {
  std::optional<c10::Device> common;
  for (size_t place = 0; place < arguments.size(); ++place) {
    const c10::Argument& argument = schema_->arguments()[place];
    if (arguments[place].isDevice()) common = arguments[place].toDevice();
    const bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    with_tensors_changed(arguments[place], [&](const at::Tensor& tensor) {
      if (tensor.is_cuda() && !common) common = tensor.device();
      const bool may_be_on_cpu = (takes_indices_ && argument.name() == "indices") ||
                                 (takes_cpu_scalars_ && tensor.dim() == 0 && !is_written);
      TORCH_CHECK(tensor.is_cuda() ? tensor.device() == common : may_be_on_cpu,
                  "Expected all tensors to be on the same device, but ", name_, " got '",
                  argument.name(), "' on ", tensor.device());
      return tensor;
    });
  }
  return common.value_or(c10::Device(c10::kCUDA));
}

void CardRules::check_types(Arguments arguments) const {
  if (is_among(name_, {"mm", "addmm", "bmm", "baddbmm", "addmv", "dot", "convolution"})) {
    TORCH_CHECK_NOT_IMPLEMENTED(!c10::isIntegralType(type_of(arguments[0]), /*includeBool=*/true),
                                name_, " is not implemented for ", type_of(arguments[0]));
  }
  if (!is_among(name_, {"native_layer_norm", "native_group_norm"})) return;
  for (const c10::IValue& other : arguments) {
    TORCH_CHECK(!is_given(other) || type_of(other) == type_of(arguments[0]), name_,
                " expected scalar type ", type_of(arguments[0]), " but found ", type_of(other));
  }
}

void CardRules::check_fused_optimizer(Arguments arguments) const {
  const std::vector<at::Tensor> weights = arguments[0].toTensorVector();
  for (size_t place = 0; place < arguments.size(); ++place) {
    const std::string& name = schema_->arguments()[place].name();
    size_t index = 0;
    with_tensors_changed(arguments[place], [&](const at::Tensor& tensor) {
      const bool is_number = is_among(name, {"state_steps", "grad_scale", "found_inf", "lr"});
      TORCH_CHECK(is_number ? tensor.scalar_type() == at::kFloat
                            : tensor.dtype() == weights.front().dtype() &&
                                  has_same_layout(tensor, weights.at(index++)),
                  name_, ": '", name, "' must have the same dtype, device, and layout");
      return tensor;
    });
  }
}

void CardRules::check_determinism(Arguments arguments) const {
  if (!at::globalContext().deterministicAlgorithms()) return;
  if (is_among(name_, {"_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward",
                       "_ctc_loss_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward",
                       "grid_sampler_2d_backward", "nll_loss2d_forward", "put",
                       "reflection_pad1d_backward", "upsample_bicubic2d_backward",
                       "upsample_linear1d_backward"}) ||
      (name_ == "bincount" && is_given(arguments[1])))
    at::Context::alertNotDeterministic(name_);
}

// The host needs a value, or the size of a result.
bool CardRules::waits(Arguments arguments) const {
  if (name_ == "repeat_interleave") return arguments[1].isNone();
  if (!takes_indices_) {
    return is_among(name_, {"_local_scalar_dense", "_unique", "_unique2", "bincount", "equal",
                            "masked_select", "nonzero", "unique_consecutive", "unique_dim"});
  }
  // A mask that is given one number becomes a masked_fill.
  const bool fills = name_ != "index" && arguments[2].toTensor().is_cpu() && !arguments[3].toBool();
  return std::ranges::any_of(arguments[1].toListRef(), [&](const c10::IValue& index) {
    return is_given(index) &&
           (index.toTensor().is_cpu() || (type_of(index) == at::kBool && !fills));
  });
}

bool CardRules::is_device_assertion(const c10::Error& error) const {
  const std::string_view text = error.what_without_backtrace();
  const auto says = [&](const char* words) { return text.find(words) != std::string_view::npos; };
  if (name_ == "binary_cross_entropy") return says("between 0 and 1");
  return is_among(name_,
                  {"_index_put_impl", "gather", "index", "index_add", "index_select",
                   "nll_loss2d_forward", "nll_loss_forward", "scatter", "scatter_add", "take"}) &&
         (says("out of range") || says("out of bounds")) && !says("Dimension");
}

}  // namespace fulmen::simulated
