#include <ATen/Parallel.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/stack.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/precision/finiteness.h>
#include <fulmen/precision/operand_types.h>

#include <atomic>
#include <cmath>

namespace fulmen::detail {
namespace {

// Without the sign, floats are ordered as their bits are, and NaN comes last.
template <class Bits>
bool are_below(const void* data, int64_t count, Bits limit) {
  constexpr Bits kWithoutSign = std::numeric_limits<Bits>::max();
  std::atomic<bool> all_are = true;
  at::parallel_for(0, count, 1 << 17, [&](int64_t begin, int64_t end) {
    const Bits most = vectorized([=, values = static_cast<const Bits*>(data)] {
      Bits largest = 0;
#pragma GCC unroll 4
      for (int64_t i = begin; i < end; ++i)
        largest = std::max(largest, static_cast<Bits>(values[i] & kWithoutSign));
      return largest;
    });
    if (most >= limit) all_are = false;
  });
  return all_are;
}

bool are_below(const at::Tensor& flat, float limit) {
  const void* data = flat.const_data_ptr();
  if (flat.scalar_type() == at::kFloat)
    return are_below(data, flat.numel(), std::bit_cast<int32_t>(limit));
  const uint16_t bits =
      flat.scalar_type() == at::kHalf ? c10::Half(limit).x : c10::BFloat16(limit).x;
  return are_below(data, flat.numel(), static_cast<int16_t>(bits));
}

// Undefined if there are none that can be compared.
at::Tensor values_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_floating_point() || tensor.element_size() == 1 ||
      tensor.is_nested() || tensor.is_meta())
    return {};
  const at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor;
  return values.layout() == at::kStrided && values.numel() > 0 ? values.detach() : at::Tensor();
}

}  // namespace

bool is_finite(const at::Tensor& tensor) {
  if (tensor.defined() && is_flat(tensor) && tensor.has_storage())
    return are_below(tensor, HUGE_VALF);
  return !ValueRange(tensor).is_worse_than({});
}

bool are_finite(const Operands& values) {
  bool all_are = true;
  for_each_float(values, [&](const at::Tensor& tensor) { all_are = all_are && is_finite(tensor); });
  return all_are;
}

ValueRange::ValueRange(const at::Tensor& tensor) {
  const at::Tensor values = values_of(tensor);
  if (!values.defined()) return;
  const auto [lowest, highest] = at::aminmax(values);
  const at::Tensor both = at::stack({lowest, highest}).to(c10::kCPU, at::kDouble);
  const double* ends = both.const_data_ptr<double>();
  has_nan = std::isnan(ends[0]);
  low = std::min(low, ends[0]);
  high = std::max(high, ends[1]);
}

ValueRange::ValueRange(const Operands& values) {
  for_each_float(values, [this](const at::Tensor& tensor) {
    const ValueRange own(tensor);
    low = std::min(low, own.low);
    high = std::max(high, own.high);
    has_nan = has_nan || own.has_nan;
  });
  for (const c10::IValue& value : values) {
    if (!value.isDouble()) continue;
    low = std::min(low, value.toDouble());
    high = std::max(high, value.toDouble());
    has_nan = has_nan || std::isnan(value.toDouble());
  }
}

bool ValueRange::is_worse_than(const ValueRange& inputs) const {
  return !inputs.has_nan && (has_nan || (std::isinf(low) && !std::isinf(inputs.low)) ||
                             (std::isinf(high) && !std::isinf(inputs.high)));
}

bool is_beyond_float16(const at::Tensor& tensor) {
  if (tensor.defined() && is_flat(tensor) && are_below(tensor, kFloat16Overflow)) return false;
  const at::Tensor values = values_of(tensor);
  return values.defined() && ValueRange(values.nan_to_num(0, 0, 0)).largest() >= kFloat16Overflow;
}

}  // namespace fulmen::detail
