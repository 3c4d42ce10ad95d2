#pragma once

#include <fulmen/core/schema.h>
#include <fulmen/optim/custom_optimizer.h>

#include <array>
#include <unordered_map>

namespace fulmen {

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  int64_t ns_steps = 5;
  /// "original" or "match_rms_adamw".
  std::optional<std::string> adjust_lr_fn;
  // For the parameters that are not matrices.
  std::array<double, 2> adamw_betas = {0.9, 0.999};
  double adamw_eps = 1e-8;

  void describe(Schema& schema);
};

/// `torch.optim.Muon`: it steps each matrix along its momentum, made nearly orthogonal. PyTorch's
/// refuses other parameters, such as biases. This one steps them by AdamW, at the same rate.
class Muon final : public torch::optim::Optimizer, public PerParameterState {
 public:
  using Options = MuonOptions;
  explicit Muon(const std::vector<ParameterGroup>& groups, const Options& options = {});
  explicit Muon(const std::vector<at::Tensor>& parameters, const Options& options = {})
      : Muon({ParameterGroup{parameters}}, options) {}

  at::Tensor step(LossClosure closure = nullptr) override;

  State state_of(const at::Tensor& parameter) const override;
  void load_state_of(const at::Tensor& parameter, const State& state) override;

 private:
  std::unordered_map<const void*, State> states_;
};

}  // namespace fulmen
