#pragma once

#include <fulmen/optim/optimizer.h>

namespace fulmen {

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;

  void describe(Schema& schema);
};

/// `torch.optim.RMSprop`.
class RMSprop final : public detail::OptimizerWith<RMSpropOptions> {
 public:
  explicit RMSprop(const std::vector<ParameterGroup>& groups, const Options& options = {});
  explicit RMSprop(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : RMSprop({ParameterGroup{parameters}}, options) {}

 private:
  std::array<bool, 3> slots_in_use(const torch::optim::OptimizerOptions& group) const override;
  detail::UpdateRule rule_for(const torch::optim::OptimizerOptions& group, int64_t step,
                              bool slots_are_new) const override;
  void update_fused(const torch::optim::OptimizerOptions& group,
                    detail::FusedUpdate& fused) const override;
  void update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
              const at::Tensor& raw_gradient, detail::ParameterState& state) const override;
};

}  // namespace fulmen
