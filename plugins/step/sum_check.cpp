#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <fulmen/plugins/step/sum_check.h>

namespace fulmen::detail {

SumCheck::SumCheck(std::vector<at::Tensor> parameters)
    : parameters_(std::move(parameters)), own_(sample()) {}

at::Tensor SumCheck::sample() const {
  constexpr int64_t kValuesOfEach = 1024;
  const at::Tensor zero = parameters_.front().detach().new_zeros({1}, at::kDouble);
  std::vector<at::Tensor> parts = {zero};
  for (const at::Tensor& parameter : parameters_) {
    if (!parameter.is_floating_point()) continue;
    const int64_t stride = 1 + parameter.numel() / kValuesOfEach;
    const at::Tensor& gradient = parameter.grad();
    // The caller refuses a gradient of another size.
    const at::Tensor all = gradient.defined() && gradient.numel() == parameter.numel()
                               ? gradient.detach().to_dense().reshape({-1})
                               : zero.expand({parameter.numel()});
    parts.push_back(all.slice(0, 0, std::nullopt, stride).to(zero.options()));
  }
  return at::cat(parts);
}

at::Tensor SumCheck::differs(ProcessGroup& group, double own_factor, bool abstains) const {
  // Enough for a sum that is sent in bfloat16, even if its parts nearly cancel.
  constexpr double kTolerance = 0.02;
  const at::Tensor sum = sample();
  const at::Tensor part = own_.mul(own_factor);
  const at::Tensor totals =
      at::stack({part.dot(sum).sub(sum.dot(sum).div(group.size())),
                 part.norm().mul(sum.norm()).mul(kTolerance), sum.new_full({}, abstains ? 1 : 0)});
  group.all_reduce(totals).wait();
  // A sum that is not finite skips the step. One that is finite though a part was not is wrong.
  const at::Tensor agrees = totals[0].abs().le(totals[1]).logical_and(totals[0].isfinite());
  return sum.isfinite().all().logical_and(totals[2].eq(0)).logical_and(agrees.logical_not());
}

}  // namespace fulmen::detail
