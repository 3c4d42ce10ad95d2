#include <fulmen/backend/dispatch.h>
#include <fulmen/models/exported/mixed_types.h>

#include <cmath>

namespace fulmen::detail {
namespace {

double largest_of(at::ScalarType type) {
  if (type == at::kHalf) return std::numeric_limits<c10::Half>::max();
  if (type == at::kBFloat16) return std::numeric_limits<c10::BFloat16>::max();
  return type == at::kFloat ? std::numeric_limits<float>::max()
                            : std::numeric_limits<double>::max();
}

}  // namespace

bool unify_types(const c10::FunctionSchema& schema, torch::jit::Stack& operands,
                 at::ScalarType weight_type) {
  std::optional<at::ScalarType> type;
  const bool writes_first = !operands.empty() && schema.is_mutable({c10::SchemaArgType::input, 0});
  change_tensors(operands, operands.size(), [&](const at::Tensor& tensor) {
    if (!type || (!writes_first && tensor.scalar_type() == weight_type))
      type = tensor.scalar_type();
    return tensor;
  });
  if (!type) return false;
  bool has_changed = false;
  change_tensors(operands, operands.size(), [&](const at::Tensor& tensor) {
    if (tensor.scalar_type() == *type || tensor.unsafeGetTensorImpl()->is_wrapped_number())
      return tensor;
    has_changed = true;
    return tensor.to(*type);
  });
  const double largest = largest_of(*type);
  for (c10::IValue& operand : operands) {
    if (!operand.isDouble() || !std::isfinite(operand.toDouble()) ||
        std::abs(operand.toDouble()) <= largest)
      continue;
    operand = std::copysign(largest, operand.toDouble());
    has_changed = true;
  }
  return has_changed;
}

}  // namespace fulmen::detail
