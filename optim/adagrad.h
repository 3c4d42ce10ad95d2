#pragma once

#include <fulmen/optim/plain_optimizer.h>

namespace fulmen {

struct AdagradOptions {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;

  void describe(Schema& schema);
};

/// `torch.optim.Adagrad`.
class Adagrad final : public detail::PlainOptimizer<AdagradOptions> {
 public:
  using PlainOptimizer::PlainOptimizer;

 private:
  void update(const at::Tensor& parameter, const at::Tensor& raw_gradient, State& state,
              const Options& options) const override;
};

}  // namespace fulmen
