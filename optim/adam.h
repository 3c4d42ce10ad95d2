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

namespace detail {

/// Adam and AdamW, which differ only in how they decay the weights.
template <class Options>
class AdamWith : public OptimizerWith<Options> {
 public:
  explicit AdamWith(const std::vector<ParameterGroup>& groups, const Options& options = {})
      : OptimizerWith<Options>(groups, options, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}) {}
  explicit AdamWith(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : AdamWith({ParameterGroup{parameters}}, options) {}

 private:
  std::array<bool, 3> slots_in_use(const torch::optim::OptimizerOptions& group) const override;
  UpdateRule rule_for(const torch::optim::OptimizerOptions& group, int64_t count,
                      bool slots_are_new) const override;
  void update_fused(const torch::optim::OptimizerOptions& group, FusedUpdate& fused) const override;
  void update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
              const at::Tensor& raw_gradient, ParameterState& state) const override;
};

extern template class AdamWith<AdamOptions>;
extern template class AdamWith<AdamWOptions>;

}  // namespace detail

/// `torch.optim.Adam`.
class Adam final : public detail::AdamWith<AdamOptions> {
 public:
  using AdamWith::AdamWith;
};

/// `torch.optim.AdamW`.
class AdamW final : public detail::AdamWith<AdamWOptions> {
 public:
  using AdamWith::AdamWith;
};

}  // namespace fulmen
