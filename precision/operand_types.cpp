#include <fulmen/backend/dispatch.h>
#include <fulmen/precision/operand_types.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

bool is_16_bit(const at::Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type());
}

// Unlike `to`, it leaves the weight's gradient in float32. That is as large as the layer's inputs,
// which have outgrown float16.
struct WidenWeight : torch::autograd::Function<WidenWeight> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                            const at::Tensor& /*weight*/, const at::Tensor& values) {
    return values.variable_data();
  }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          const std::vector<at::Tensor>& gradients) {
    return {gradients.front(), {}};
  }
};

at::Tensor in_place_of(const at::Tensor& weight, const at::Tensor& values) {
  at::Tensor wide = WidenWeight::apply(weight, values);
  if (wide.grad_fn())
    wide.grad_fn()->next_edge(0).function->mutable_input_metadata(0).set_grad_dtype(std::nullopt);
  return wide;
}

at::Tensor widened(const at::Tensor& tensor) {
  if (!is_16_bit(tensor)) return tensor;
  const at::Tensor whole = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  if (!c10::GradMode::is_enabled() || !tensor.requires_grad() || !whole.is_leaf() ||
      !whole.requires_grad() || whole.scalar_type() != at::kHalf ||
      whole.layout() != at::kStrided || !whole.is_non_overlapping_and_dense())
    return tensor.to(at::kFloat);
  at::Tensor wide = in_place_of(whole, whole.variable_data().to(at::kFloat));
  if (whole.is_same(tensor)) return wide;
  return wide.as_strided(tensor.sizes(), tensor.strides(),
                         tensor.storage_offset() - whole.storage_offset());
}

// For `x += y`: the tensor itself turns float32, unless another one shares its memory.
void widen_in_place(const at::Tensor& tensor) {
  const at::Tensor whole = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  if (!is_16_bit(tensor) || whole.dtype() != tensor.dtype() || whole.layout() != at::kStrided ||
      (whole.is_leaf() && whole.requires_grad()) || !whole.is_non_overlapping_and_dense() ||
      whole.storage().use_count() != (tensor.is_view() ? 2 : 1))
    return;
  const int64_t offset = tensor.storage_offset() - whole.storage_offset();
  const at::Tensor wide = whole.variable_data().to(at::kFloat);
  if (tensor.is_view()) tensor.set_data(wide.as_strided(tensor.sizes(), tensor.strides(), offset));
  whole.set_data(wide);
}

void convert_from(size_t first, Operands& operands, at::ScalarType type) {
  change_tensors(operands, operands.size() - first,
                 [type](const at::Tensor& tensor) { return tensor.to(type); });
}

// The 16-bit type, if there are both such operands and float32 ones.
std::optional<at::ScalarType> mixed_with_float32(const Operands& operands) {
  std::optional<at::ScalarType> narrow;
  bool has_float32 = false;
  for_each_float(operands, [&](const at::Tensor& tensor) {
    if (is_16_bit(tensor)) narrow = tensor.scalar_type();
    has_float32 = has_float32 || tensor.scalar_type() == at::kFloat;
  });
  return has_float32 ? narrow : std::nullopt;
}

// The second to fifth operands are its weights and statistics.
bool has_16_bit_state(const Operands& operands) {
  return std::any_of(operands.begin() + 1, operands.begin() + 5, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && is_16_bit(value.toTensor());
  });
}

}  // namespace

void copy_what_is_written(const Operation& operation, Operands& operands) {
  const auto copy = [](c10::IValue& operand) {
    if (operand.isTensor() && operand.toTensor().defined())
      operand = operand.toTensor().detach().clone();
  };
  if (operation.is_in_place) copy(operands.front());
  // Its running statistics.
  if (operation.kind == Operation::Kind::batch_norm) std::for_each_n(operands.begin() + 3, 2, copy);
}

void take_masters(Operands& operands, const MasterWeights& masters) {
  change_tensors(operands, operands.size(), [&](const at::Tensor& tensor) {
    const at::Tensor* master = masters.master_of(tensor);
    const bool is_whole =
        master != nullptr && master->sizes() == tensor.sizes() && tensor.layout() == at::kStrided;
    return is_whole ? in_place_of(tensor, masters.precise(tensor)) : tensor;
  });
}

void compute_by_rules(const Operation& operation, Operands& operands, Compute compute,
                      const TypeRules& rules) {
  using enum Operation::Kind;
  if (rules.narrow && operation.kind == loss)
    return compute_in_float32(operation, operands, compute);
  const bool may_convert = operation.kind != arithmetic && operation.kind != loss &&
                           (rules.narrow || rules.has_float32_layers);
  const std::optional<at::ScalarType> narrow =
      may_convert ? mixed_with_float32(operands) : std::nullopt;
  if (!narrow) return compute(operands);

  if (operation.kind == unmixed) {
    const bool follows_first = operation.is_in_place;
    convert_from(0, operands,
                 follows_first ? operands.front().toTensor().scalar_type() : at::kFloat);
  } else if (rules.narrow && operation.kind == norm) {
    // Its input may be beyond 16 bits, but its result is not.
    compute_in_float32(operation, operands, compute);
    operands.front() = operands.front().toTensor().to(*narrow);
    return;
  } else if (rules.narrow && (operation.kind != batch_norm || has_16_bit_state(operands))) {
    convert_from(0, operands, *narrow);
  }
  compute(operands);
}

void compute_in_float32(const Operation& operation, Operands& operands, Compute compute) {
  using enum Operation::Kind;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (operation.kind == batch_norm && has_16_bit_state(operands)) {
    // Converted copies of its statistics would take their update.
    const auto type = mixed_with_float32(operands);
    if (type) convert_from(0, operands, *type);
  } else if (operation.is_in_place) {
    const at::Tensor target = operands.front().toTensor();
    widen_in_place(target);
    if (operation.kind != arithmetic && target.is_floating_point())
      convert_from(1, operands, target.scalar_type());
  } else if (operation.kind != lookup) {
    change_tensors(operands, operands.size(), widened);
    c10::IValue* dtype = operation.dtype_place ? &operands[*operation.dtype_place] : nullptr;
    if (dtype != nullptr && dtype->isInt() && dtype->toScalarType() == at::kHalf)
      *dtype = at::kFloat;
  }
  compute(operands);
}

}  // namespace fulmen::detail
