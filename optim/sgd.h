#pragma once

#include <fulmen/optim/optimizer.h>

namespace fulmen {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  void describe(Schema& schema);
};

/// `torch.optim.SGD`.
class SGD final : public detail::OptimizerWith<SGDOptions> {
 public:
  explicit SGD(const std::vector<ParameterGroup>& groups, const Options& options = {});
  explicit SGD(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : SGD({ParameterGroup{parameters}}, options) {}

 private:
  std::array<bool, 3> slots_in_use(const torch::optim::OptimizerOptions& group) const override;
  detail::UpdateRule rule_for(const torch::optim::OptimizerOptions& group, int64_t step,
                              bool slots_are_new) const override;
  void update_fused(const torch::optim::OptimizerOptions& group,
                    detail::FusedUpdate& fused) const override;
  void update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
              const at::Tensor& gradient, detail::ParameterState& state) const override;
};

}  // namespace fulmen
