// What the simulator takes a card to refuse, to accept and to wait for. `./dev gpu-check` runs the
// same on a real one.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/precision/autocast.h>

#include "support/errors.h"
#include "support/gpu_waits.h"

namespace fulmen::test {
namespace {

class CardRulesOnDevice : public testing::Test {
 protected:
  using Calls = std::map<std::string, std::function<void()>>;

  void adam(const at::Tensor& gradient, const at::Tensor& step) const {
    at::_fused_adam_({x.clone()}, {gradient}, {x.clone()}, {x.clone()}, {}, {step}, 0.1, 0.9, 0.99,
                     0, 1e-8, false, false);
  }
  at::Tensor gru(bool is_training) const {
    const at::Tensor weight = at::ones({6, 2}, gpu).requires_grad_();
    return std::get<0>(at::gru(x.unsqueeze(0), x.unsqueeze(0), {weight, weight.clone()},
                               /*has_biases=*/false, 1, 0, is_training, false, false));
  }

  c10::Device gpu{c10::kCUDA, 0};
  at::Tensor x = at::ones({2, 2}, gpu);
  at::Tensor labels = at::zeros({2}, at::device(gpu).dtype(at::kLong));
  at::Tensor on_cpu = at::ones({2, 2});
};

TEST_F(CardRulesOnDevice, TheseAreRefused) {
  const at::Tensor one = x.sum();
  Calls calls = {
      {"a CPU's tensor", [&] { x.add(on_cpu); }},
      {"a CPU's scalar in a loss", [&] { at::binary_cross_entropy(one.sigmoid(), at::ones({})); }},
      {"a write to the CPU", [&] { at::zeros({}).add_(one); }},
      {"a CPU's index", [&] { x.index_select(0, at::zeros({1}, at::kLong)); }},
      {"a CPU's generator", [&] { x.clone().normal_(0, 1, at::detail::createCPUGenerator(1)); }},
      {"a product of integers", [&] { labels.view({1, 2}).mm(labels.view({2, 1})); }},
      {"a product of two types", [&] { x.to(at::kHalf).mm(x); }},
      {"a layer norm of two types", [&] { at::layer_norm(x.to(at::kHalf), {2}, x[0], x[0]); }},
      {"a group norm of two types", [&] { at::group_norm(x.to(at::kHalf), 1, x[0], x[0]); }},
      {"a fused update of two types", [&] { adam(x.to(at::kHalf), one); }},
      {"a fused update of two layouts", [&] { adam(x.t(), one); }},
      {"a fused update's count on the CPU", [&] { adam(x.clone(), at::ones({})); }},
      {"a kernel that only a CPU has",
       [&] { at::slow_conv3d(x.view({1, 1, 1, 2, 2}), x.view({1, 1, 1, 2, 2}), {1, 2, 2}); }},
      {"the backward pass of a GRU in eval mode", [&] { gru(false).sum().backward(); }},
      {"a kernel that is not deterministic", [&] {
         const auto restore = c10::make_scope_exit(
             [] { at::globalContext().setDeterministicAlgorithms(false, false); });
         at::globalContext().setDeterministicAlgorithms(true, false);
         labels.bincount(x[0]);
       }}};
  if (detail::gpu_count() > 1)
    calls["two GPUs"] = [&] { x.add(at::ones({2, 2}, c10::Device(c10::kCUDA, 1))); };
  for (const auto& [name, call] : calls) EXPECT_THROW(call(), c10::Error) << name;
}

TEST_F(CardRulesOnDevice, TheseWait) {
  const at::Tensor mask = x.gt(0);
  const Calls calls = {{"item", [&] { x.sum().item(); }},
                       {"a download", [&] { x.cpu(); }},
                       {"an upload", [&] { on_cpu.to(gpu); }},
                       {"equal", [&] { x.equal(x.mul(2)); }},
                       {"nonzero", [&] { x.nonzero(); }},
                       {"masked_select", [&] { x.masked_select(mask); }},
                       {"an index by a mask", [&] { x.index({mask}); }},
                       {"an index from the CPU", [&] { x.index({at::zeros({1}, at::kLong)}); }},
                       {"bincount", [&] { labels.bincount(); }},
                       {"unique", [&] { at::_unique2(labels); }},
                       {"repeat_interleave", [&] { at::repeat_interleave(labels.add(1)); }}};
  for (const auto& [name, call] : calls) {
    const int64_t before = gpu_waits();
    call();
    EXPECT_GT(gpu_waits(), before) << name;
  }
}

TEST_F(CardRulesOnDevice, TheseAreTakenWithoutAWait) {
  const at::Tensor half = x.to(at::kHalf);
  const Calls calls = {
      {"a CPU's scalar in a sum", [&] { x.add(at::ones({})).gt(at::ones({})); }},
      {"a pinned upload", [&] { on_cpu.pin_memory().to(gpu, /*non_blocking=*/true); }},
      {"a fill by a mask", [&] { x.clone().index_put_({x.gt(0)}, 2); }},
      {"an index", [&] { x.index({labels}).take(labels); }},
      {"a product into float32",
       [&] { EXPECT_EQ(at::mm(half, half, at::kFloat).dtype(), at::kFloat); }},
      {"a softmax into float32", [&] { half.softmax(0, at::kFloat); }},
      {"a batch norm of two types",
       [&] { at::batch_norm(half, x[0], x[0], x[0], x[0], false, 0, 1e-5, false); }},
      {"norms in float64", [&] { at::_foreach_norm({half, half}, HUGE_VAL, at::kDouble); }},
      {"a float32 factor", [&] { at::_foreach_mul_({half.clone()}, x.sum()); }},
      {"a fused update", [&] { adam(x.clone(), x.sum()); }},
      {"dropout", [&] { at::dropout(x, 0.5, true); }},
      {"a GRU's two passes", [&] { gru(true).sum().backward(); }}};
  for (const auto& [name, call] : calls) {
    const int64_t before = gpu_waits();
    EXPECT_NO_THROW(call()) << name;
    EXPECT_EQ(gpu_waits(), before) << name;
  }
}

TEST_F(CardRulesOnDevice, RandomNumbersComeFromTheGpusOwnGenerator) {
  const auto draw = [&] { return at::dropout(at::rand({64}, gpu), 0.5, true); };
  at::manual_seed(1);
  const at::Tensor state_of_cpu = at::detail::getDefaultCPUGenerator().get_state();
  const at::Tensor first = draw();
  EXPECT_FALSE(first.equal(draw()));
  EXPECT_TRUE(state_of_cpu.equal(at::detail::getDefaultCPUGenerator().get_state()));
  at::manual_seed(1);
  EXPECT_TRUE(first.equal(draw()));
}

TEST_F(CardRulesOnDevice, ARecurrentLayerUnderAutocastGivesFloat16OnlyWhereTheLossIsScaled) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const AutocastGuard autocast(c10::kCUDA, type);
    EXPECT_EQ(gru(true).scalar_type(), type == at::kHalf ? at::kHalf : at::kFloat);
  }
}

}  // namespace
}  // namespace fulmen::test
