#include <ATen/ops/full.h>

#include <random>

#include "support/program.h"

namespace fulmen::test {
namespace {

TEST(TensorPool, GivesTensorsMemoryOfTheirOwnAndUsesItAgain) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "there is no pool under AddressSanitizer";
#endif
  ASSERT_TRUE(succeeded(run({"--version"})));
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

}  // namespace
}  // namespace fulmen::test
