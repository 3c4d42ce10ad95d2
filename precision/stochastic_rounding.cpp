#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/arange.h>
#include <fulmen/precision/stochastic_rounding.h>

namespace fulmen::detail {

at::Tensor rounding_noise(const std::vector<NoiseStretch>& stretches, c10::Device device) {
  // ATen has no unsigned arithmetic, but signed products and sums have the same bits.
  const auto as_signed = [](uint64_t bits) { return static_cast<int32_t>(bits); };
  constexpr uint64_t kSpacing = 0x9E3779B1U;
  std::vector<int64_t> counts;
  std::vector<at::Scalar> offsets;
  int64_t total = 0;
  for (const auto& [count, seed, first] : stretches) {
    counts.push_back(count);
    offsets.emplace_back(as_signed(seed + static_cast<uint64_t>(first - total) * kSpacing));
    total += count;
  }
  const at::Tensor bits = at::arange(total, at::device(device).dtype(at::kInt));
  at::_foreach_add_(bits.mul_(as_signed(kSpacing)).split_with_sizes(counts), offsets);
  const auto fold = [&bits](int shift) {
    return bits.bitwise_xor_(bits.bitwise_right_shift(shift).bitwise_and_((1 << (32 - shift)) - 1));
  };
  fold(16).mul_(as_signed(0x7FEB352DU));
  fold(15).mul_(as_signed(0x846CA68BU));
  return fold(16);
}

void round_stochastically(const at::Tensor& values, const at::Tensor& noise) {
  constexpr int32_t kDropped = 0xFFFF;
  // The noise would carry CUDA's NaN, which is the highest, into the sign.
  constexpr int32_t kLowestQuietNan = 0x7FC00000;
  const at::Tensor bits = values.view(at::kInt).clamp_max_(kLowestQuietNan);
  bits.add_(noise.bitwise_and(kDropped).view(bits.sizes())).bitwise_and_(~kDropped);
}

}  // namespace fulmen::detail
