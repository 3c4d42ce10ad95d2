#pragma once

#include <fulmen/optim/plain_optimizer.h>

#include <array>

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
class Muon final : public detail::PlainOptimizer<MuonOptions> {
 public:
  using PlainOptimizer::PlainOptimizer;

 private:
  void update(const at::Tensor& parameter, const at::Tensor& gradient, State& state,
              const Options& options) const override;
};

}  // namespace fulmen
