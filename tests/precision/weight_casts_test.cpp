#include "support/kernels.h"

namespace fulmen::test {
namespace {

// Each output is the mean of a row of the weight.
at::Tensor mean_by_layer(const at::Tensor& weight) {
  return at::linear(at::full({2, 128}, 1.0 / 128), weight.view({128, 128})).mean();
}

TEST(WeightCasts, AreMadeOnceForManyUsesWhoseGradientsAddUpInFloat32) {
  const at::Tensor weight = at::ones({128, 128}).requires_grad_();
  std::set<const void*> casts;
  at::Tensor sum = at::zeros({});
  const auto use_often = [&] {
    for (int use = 0; use < 301; ++use) {
      const at::Tensor output = at::mm(at::ones({1, 128}).requires_grad_(), weight);
      sum = sum + output.sum();
    }
    return 0;
  };
  watch_operators([&] { in_a_step(use_often, true, {.dtype = "bfloat16"}); },
                  [&](const at::RecordFunction& call) {
                    for (const c10::IValue& result : call.outputs()) {
                      if (result.isTensor() && result.toTensor().dtype() == at::kBFloat16 &&
                          result.toTensor().numel() == weight.numel())
                        casts.insert(result.toTensor().const_data_ptr());
                    }
                  });
  EXPECT_EQ(casts.size(), 1);
  sum.backward();
  EXPECT_TRUE(weight.grad().eq(301).all().item<bool>());
}

TEST(WeightCasts, FollowEveryKindOfWriteWithinOneForwardPass) {
  const std::vector<std::function<void(const at::Tensor&)>> writes = {
      [](const at::Tensor& weight) { weight.detach().fill_(2); },
      [](const at::Tensor& weight) { weight.data().fill_(2); },
      [](const at::Tensor& weight) { weight.set_data(at::full_like(weight, 2)); },
      [](const at::Tensor& weight) { at::_foreach_add_({weight.data()}, 1); },
      [](const at::Tensor& weight) { std::fill_n(weight.data_ptr<float>(), weight.numel(), 2); }};
  for (const auto& write : writes) {
    const at::Tensor weight = at::ones({int64_t{128} * 128}).requires_grad_();
    const auto before_and_after = [&] {
      const auto before = mean_by_layer(weight).item<double>();
      write(weight);
      return std::pair(before, mean_by_layer(weight).item<double>());
    };
    EXPECT_EQ(in_a_step(before_and_after, true, {.dtype = "bfloat16"}), std::pair(1.0, 2.0));
  }
}

TEST(WeightCasts, FollowTheOptimizerAndHooksThatWriteThroughAKeptPointer) {
  Probe probe(int64_t{128} * 128);
  auto* const values = probe.w.data_ptr<float>();
  std::vector<double> seen;
  probe.step = [&](const Batch&, int64_t) {
    const at::Tensor mean = mean_by_layer(probe.w);
    seen.push_back(mean.item<double>());
    return mean * probe.w.numel();
  };
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context&) {
    std::for_each_n(values, probe.w.numel(), [](float& value) { value += 10; });
  };
  fit(probe, gradients_of({1, 1, 1, 1}), {.precision = "bf16-mixed", .accumulate_grad_batches = 2},
      spy);
  EXPECT_THAT(seen, ElementsAre(0, 10, 19, 29));
}

}  // namespace
}  // namespace fulmen::test
