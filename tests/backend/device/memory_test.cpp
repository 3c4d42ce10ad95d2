#include <fulmen/backend/device/gpu.h>
#include <fulmen/backend/kernels/linear_cross_entropy.h>

#include "support/kernels.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// The most bytes that the second step of a fit holds, beyond those in use before the fit.
double peak_in_fit(Probe& probe, const std::string& precision) {
  struct AfterFirst : Callback {
    void on_train_batch_start(Context& context, const Batch& /*batch*/, int64_t index) override {
      peak = detail::take_peak_gpu_bytes(context.device()) * index;
    }
    int64_t peak = 0;
  };
  const c10::Device gpu(c10::kCUDA, 0);
  detail::use_gpu(gpu);
  detail::take_peak_gpu_bytes(gpu);
  const int64_t before = detail::take_peak_gpu_bytes(gpu);
  const auto meter = std::make_shared<AfterFirst>();
  fit(probe, gradients_of({1, 1, 1}),
      {.precision = precision, .amp = {.loss_scale = 1}, .callbacks = {meter}});
  return static_cast<double>(meter->peak) / 2 - static_cast<double>(before);
}

TEST(MemoryOnDevice, AStepOf16BitWeightsMakesNoWholeCopies) {
  constexpr int64_t kWeights = 2'000'000;
  // The weight, its master if it has one, two averages, and the gradient in 16 bits and in float32.
  for (const auto& [precision, bytes] : {std::pair("O2", 20), std::pair("16-true", 16)}) {
    Probe probe(kWeights);
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return probe.w[0] * 2; };
    probe.optimizers = [&] { return std::make_unique<AdamW>(probe.parameters()); };
    EXPECT_LT(peak_in_fit(probe, precision) / kWeights, bytes + 0.1) << precision;
  }
}

TEST(MemoryOnDevice, TheCrossEntropyHoldsOneChunkOfLogits) {
  constexpr int64_t kRows = 2048;
  constexpr int64_t kClasses = 30'000;
  for (const char* precision : {"32-true", "16-mixed"}) {
    Probe probe(kClasses);
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      return linear_cross_entropy(batch["g"].expand({kRows, 1}), probe.w.unsqueeze(1),
                                  batch["g"].to(at::kLong).expand({kRows}));
    };
    EXPECT_LT(peak_in_fit(probe, precision), 0.3 * 4 * kRows * kClasses) << precision;
  }
}

TEST(ChunkedCrossEntropyOnDevice, AgreesWithALayerAndItsLoss) {
  seed_everything(0);
  const c10::Device gpu(c10::kCUDA, 0);
  const Tensors operands = {at::randn({300, 8}, gpu), at::randn({4000, 8}, gpu),
                            at::randn({4000}, gpu)};
  const at::Tensor target = at::randint(4000, {300}, at::device(gpu).dtype(at::kLong));
  target.slice(0, 0, 70).fill_(-100);
  for (const auto& [precision, tolerance] :
       {std::pair("32-true", 1e-5), std::pair("16-mixed", 2e-3), std::pair("bf16-mixed", 2e-2)}) {
    for (const double smoothing : {0.0, 0.1}) {
      const Tensors wanted = derivatives_of(
          [&](const Tensors& in) {
            return at::cross_entropy_loss(at::linear(in[0], in[1], in[2]), target, {},
                                          at::Reduction::Mean, -100, smoothing) *
                   1024;
          },
          operands);
      Tensors found;
      Probe probe;
      probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
        found = derivatives_of(
            [&](const Tensors& in) {
              return linear_cross_entropy(in[0], in[1], target,
                                          {.bias = in[2], .label_smoothing = smoothing}) *
                     1024;
            },
            operands);
        return probe.w.sum();
      };
      fit(probe, gradients_of({1}), {.precision = precision});
      for (size_t index = 0; index < wanted.size(); ++index)
        EXPECT_LT(relative_error(found.at(index), wanted[index]), tolerance) << precision << index;
    }
  }
}

}  // namespace
}  // namespace fulmen::test
