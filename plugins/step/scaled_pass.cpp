#include <fulmen/plugins/step/scaled_pass.h>

namespace fulmen::detail {

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

at::Tensor nan_unless_finite(const at::Tensor& gradient) {
  const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
  return values.detach().mul(0).sum().abs().to(at::kFloat);
}

at::Tensor ScaledPass::scale_on(c10::Device device) const {
  // Any device takes a CPU's scalar as an argument, while a copy would wait for it.
  return scale.is_cpu() ? scale : scale.to(device);
}

at::Tensor ScaledPass::unscaled(const at::Tensor& gradient) const {
  return gradient.defined() ? widened(gradient).div(scale_on(gradient.device())) : gradient;
}

at::Tensor ScaledPass::scaled(const at::Tensor& result, const at::Tensor& original) const {
  if (!result.defined()) return result;
  const at::Tensor factor = scale_on(result.device());
  if (!original.defined()) return widened(result).mul(factor).to(result.scalar_type());
  return widened(result).mul(nan_unless_finite(original).add(factor)).to(original.scalar_type());
}

}  // namespace fulmen::detail
