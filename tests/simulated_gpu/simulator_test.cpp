// What only the simulator can show of a mistake. Its other rules are in device/card_rules_test.cpp.
#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/optim/cuda_threads.h>
#include <gmock/gmock.h>

#include "simulated_gpu/timeline.h"
#include "support/gpu_waits.h"

namespace fulmen::test {

int64_t gpu_waits() { return simulated::Timeline::instance().wait_count(); }

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only an invalid index throws.
const c10::Device kGpu(c10::kCUDA, 0);

TEST(Simulator, EndsAProcessThatReadsDeviceMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const at::Tensor values = at::ones({4}, kGpu);
  EXPECT_DEATH(std::exit(static_cast<int>(*values.data_ptr<float>()) - 1), "");
}

TEST(Simulator, FillsNewMemoryWithNan) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble})
    EXPECT_TRUE(at::empty({5}, at::device(kGpu).dtype(type)).isnan().all().item<bool>()) << type;
}

TEST(Simulator, WithholdsADownloadUntilItsEventIsWaitedFor) {
  const at::Tensor host = at::zeros({1}, at::TensorOptions().pinned_memory(true));
  host.copy_(at::full({1}, 7.0, kGpu), /*non_blocking=*/true);
  c10::Event copied(c10::kCUDA);
  copied.record(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(kGpu));
  EXPECT_TRUE(std::isnan(host.item<float>()));
  copied.synchronize();
  EXPECT_EQ(host.item<float>(), 7);
}

TEST(Simulator, NoticesAWriteToMemoryThatIsBeingUploaded) {
  const at::Tensor host = at::zeros({1}, at::TensorOptions().pinned_memory(true));
  const at::Tensor uploaded = host.to(kGpu, /*non_blocking=*/true);
  host.fill_(1);
  EXPECT_THAT([&] { uploaded.item(); }, ThrowsMessage<c10::Error>(HasSubstr("being uploaded")));
}

TEST(Simulator, CountsAReadAsAWaitUnlessABackwardPassIsQueuedBehindIt) {
  simulated::Timeline::instance().enter("training_step");
  const at::Tensor weight = at::ones({2}, kGpu).requires_grad_();
  for (const bool has_backward : {false, true}) {
    const detail::Readback read(weight.sum());
    const at::Tensor loss = weight.square().sum();
    if (has_backward) loss.backward();
    const int64_t before = gpu_waits();
    EXPECT_EQ(read.wait().item<float>(), 2);
    EXPECT_EQ(gpu_waits() - before, has_backward ? 0 : 1);
  }
  simulated::Timeline::instance().leave();
}

TEST(Simulator, CountsTheBytesOfTensorsAndOfKernelsResults) {
  const int64_t before = (detail::take_peak_gpu_bytes(kGpu), detail::take_peak_gpu_bytes(kGpu));
  at::ones({1000}, kGpu).add(1).view({10, 100}).mul_(2);
  EXPECT_EQ(detail::take_peak_gpu_bytes(kGpu) - before, 8000);
  EXPECT_EQ(detail::take_peak_gpu_bytes(kGpu), before);
}

TEST(Simulator, TurnsAnIndexOutOfRangeIntoADeviceAssertion) {
  const at::Tensor index = at::full({1}, 3, at::device(kGpu).dtype(at::kLong));
  EXPECT_THAT([&] { at::embedding(at::ones({3, 2}, kGpu), index); },
              ThrowsMessage<c10::Error>(HasSubstr("device-side assert")));
}

TEST(Simulator, RefusesAHostAddressInALaunch) {
  const detail::cuda::Row<detail::UpdateJob> on_host{};
  const detail::cuda::UpdateLaunch work{.rows = &on_host, .row_count = 1, .blocks = 1};
  EXPECT_THAT([&] { detail::cuda::launch(work); },
              ThrowsMessage<c10::Error>(HasSubstr("illegal memory access")));
}

}  // namespace
}  // namespace fulmen::test
