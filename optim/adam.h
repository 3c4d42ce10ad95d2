#pragma once

#include <fulmen/optim/optimizer.h>

namespace fulmen {

struct AdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled_weight_decay = false;

  void describe(Schema& schema);
};

struct AdamWOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;

  void describe(Schema& schema);
};

/// `torch.optim.Adam`.
class Adam final : public detail::OptimizerWith<AdamOptions> {
 public:
  explicit Adam(const std::vector<ParameterGroup>& groups, const Options& options = {});
  explicit Adam(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : Adam({ParameterGroup{parameters}}, options) {}

 private:
  std::array<bool, 3> slots_in_use(const torch::optim::OptimizerOptions& group) const override;
  detail::UpdateRule rule_for(const torch::optim::OptimizerOptions& group, int64_t step,
                              bool slots_are_new) const override;
  void update_fused(const torch::optim::OptimizerOptions& group,
                    detail::FusedUpdate& fused) const override;
  void update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
              const at::Tensor& gradient, detail::ParameterState& state) const override;
};

/// `torch.optim.AdamW`.
class AdamW final : public detail::OptimizerWith<AdamWOptions> {
 public:
  explicit AdamW(const std::vector<ParameterGroup>& groups, const Options& options = {});
  explicit AdamW(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : AdamW({ParameterGroup{parameters}}, options) {}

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
