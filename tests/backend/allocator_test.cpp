#include <ATen/ops/full.h>
#include <fulmen/backend/allocator.h>

#include <random>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "support/errors.h"

namespace fulmen::test {
namespace {

TEST(TensorPool, GivesTensorsMemoryOfTheirOwnAndUsesItAgain) {
  const detail::MemoryGuard installs_the_allocator;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  std::vector<at::Tensor> tensors(20);
  for (int round = 0; round < 2000; ++round) {
    const auto place = static_cast<int64_t>(random() % tensors.size());
    at::Tensor& tensor = tensors[place];
    ASSERT_TRUE(!tensor.defined() || tensor.eq(place).all().item<bool>());
    tensor = at::full({static_cast<int64_t>(random() % 400'000)}, place, at::kByte);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 64, 0);
  }
  // Only gaps that have been joined again can hold it in the same place.
  tensors.clear();
  const void* before = at::full({20'000'000}, 1, at::kByte).data_ptr();
  for (int count = 0; count < 50; ++count) tensors.push_back(at::full({500'000}, 1, at::kByte));
  tensors.clear();
  EXPECT_EQ(at::full({20'000'000}, 1, at::kByte).data_ptr(), before);
}

TEST(TensorPool, IsCountedWithTheSmallTensors) {
  const detail::TensorMemoryMeter meter;
  const at::Tensor small = at::full({100}, 1, at::kByte);
  for (int count = 0; count < 3; ++count) at::full({1'000'000}, 1, at::kByte);
  EXPECT_EQ(detail::TensorMemoryMeter::peak_bytes(), 1'000'100);
}

#ifdef __SANITIZE_ADDRESS__
TEST(TensorPool, LetsTheSanitizerSeeAWritePastATensorOrAfterItsEnd) {
  const detail::MemoryGuard installs_the_allocator;
  at::Tensor tensor = at::full({1'000'000}, 1, at::kByte);
  const char* data = static_cast<const char*>(tensor.data_ptr());
  EXPECT_FALSE(__asan_address_is_poisoned(data + 999'999));
  EXPECT_TRUE(__asan_address_is_poisoned(data + 1'000'000));
  tensor.reset();
  EXPECT_TRUE(__asan_address_is_poisoned(data));
}
#endif

}  // namespace
}  // namespace fulmen::test
