// against_lightning.py compares whole runs with torch.optim.Muon's.
#include <fulmen/optim/muon.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

TEST(Muon, StepsAMatrixByANearlyOrthogonalOneAndTheRestByAdamW) {
  seed_everything(1);
  const at::Tensor matrix = at::zeros({32, 8}).requires_grad_();
  const at::Tensor bias = at::ones({8}).requires_grad_();
  const at::Tensor twin = at::ones({8}).requires_grad_();
  Muon muon(std::vector{matrix, bias}, {.lr = 0.5});
  AdamW adamw(std::vector{twin}, {.lr = 0.5, .weight_decay = 0.1});
  for (int step = 0; step < 3; ++step) {
    matrix.mutable_grad() = step == 0 ? 100 * at::randn({32, 8}) : at::Tensor();
    twin.mutable_grad() = bias.mutable_grad() = at::randn({8});
    muon.step();
    adamw.step();
  }
  // The rate is doubled for a matrix that is four times as tall as it is wide.
  const at::Tensor singular_values = at::linalg_svdvals(matrix.detach());
  EXPECT_GT(singular_values.min().item<double>(), 0.6);
  EXPECT_LT(singular_values.max().item<double>(), 1.25);
  EXPECT_TRUE(bias.allclose(twin, 0, 1e-6));
}

}  // namespace
}  // namespace fulmen::test
