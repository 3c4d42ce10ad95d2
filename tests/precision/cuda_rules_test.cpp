#include <fulmen/precision/autocast.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

using Types = std::map<std::string, at::ScalarType>;

// The types that operations on a float16 tensor give inside a training step.
Types types_under(const std::string& rules, const std::string& accelerator = "cpu") {
  Types types;
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    const at::Tensor wide = at::ones({2, 2}, probe.w.device());
    const at::Tensor x = wide.mm(wide);
    const at::Tensor gates = wide.repeat({3, 1});
    types = {{"mm", x.scalar_type()},
             {"exp", x.exp().scalar_type()},
             {"pow", x.pow(2).scalar_type()},
             {"sum", x.sum().scalar_type()},
             {"typed sum", x.sum(at::kHalf).scalar_type()},
             {"norm", x.norm(2).scalar_type()},
             {"softmax", x.softmax(0).scalar_type()},
             {"layer_norm", at::layer_norm(x, {2}).scalar_type()},
             {"addcmul", at::addcmul(x, x, wide).scalar_type()},
             {"trace", x.trace().scalar_type()},
             {"avg_pool3d", at::avg_pool3d(x.view({1, 1, 2, 2}), 1).scalar_type()},
             {"gru", std::get<0>(at::gru(wide.unsqueeze(0), wide.unsqueeze(0), {gates, gates},
                                         false, 1, 0, true, false, false))
                         .scalar_type()},
             {"relu", x.relu().scalar_type()}};
    const AutocastGuard off(probe.w.device().type(), std::nullopt);
    types["exp without autocast"] = x.exp().scalar_type();
    return Loss(probe.w.sum());
  };
  TrainerOptions options = quiet({.precision = "16-mixed", .amp = {.autocast_rules = rules}});
  options.accelerator = accelerator;
  options.devices = 1;
  Trainer(options).fit(probe, gradients_of({1}));
  return types;
}

TEST(CudaRules, CastWhatCudasAutocastWould) {
  const Types native = types_under("native");
  const Types cuda = types_under("cuda");
  for (const char* name : {"exp", "pow", "sum", "norm", "softmax", "layer_norm"}) {
    EXPECT_EQ(native.at(name), at::kHalf) << name;
    EXPECT_EQ(cuda.at(name), at::kFloat) << name;
  }
  for (const char* name : {"trace", "avg_pool3d"}) EXPECT_EQ(native.at(name), at::kFloat) << name;
  for (const char* name :
       {"mm", "gru", "typed sum", "trace", "avg_pool3d", "relu", "exp without autocast"})
    EXPECT_EQ(cuda.at(name), at::kHalf) << name;
  EXPECT_EQ(cuda.at("addcmul"), at::kFloat);
  EXPECT_EQ(types_under("native"), native);
}

TEST(CudaRulesOnDevice, GiveTheTypesThatTheDeviceGives) {
  EXPECT_EQ(types_under("cuda"), types_under("native", "cuda"));
}

TEST(CudaRules, RefuseBinaryCrossEntropy) {
  Probe probe;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss(at::binary_cross_entropy(probe.w.sigmoid(), batch["g"]));
  };
  EXPECT_THAT(error_of([&] {
                fit(probe, gradients_of({1}),
                    {.precision = "16-mixed", .amp = {.autocast_rules = "cuda"}});
              }),
              HasSubstr("use binary_cross_entropy_with_logits"));
}

}  // namespace
}  // namespace fulmen::test
