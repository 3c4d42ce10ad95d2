#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/optim/quantized_state.h>

#include <bit>

namespace fulmen::detail {
namespace {

// Of float32's 23 bits of mantissa.
constexpr int32_t kDroppedBits = 20;
constexpr int32_t kCodesInOctave = 8;
constexpr int32_t kWithoutSign = 0x7FFFFFFF;
constexpr int32_t kInfinity = 0x7F800000;
constexpr auto kBlock = static_cast<int64_t>(kCodeBlock);

constexpr int32_t highest(Code code) { return code == Code::with_sign ? 127 : 255; }

// What a code of 0 would stand for, in float32's upper 12 bits. The highest code is the power of
// two above the block's values.
constexpr int32_t base_of(Code code, int32_t exponent) {
  return std::max((exponent + 1) * kCodesInOctave - highest(code), 0);
}

// Bytes may alias anything, so these loops are vectorized only with pointers of their own.
template <Code code>
void decode_block(const uint8_t* __restrict codes, int32_t exponent, float* __restrict values,
                  size_t count) {
  const int32_t base = base_of(code, exponent);
  for (size_t i = 0; i < count; ++i) {
    const int32_t byte = codes[i];
    const int32_t size = byte & highest(code);
    int32_t bits = (size + base) << kDroppedBits;
    if constexpr (code == Code::with_sign) bits = size == 0 ? 0 : bits | (byte >> 7) << 31;
    values[i] = std::bit_cast<float>(bits);
  }
}

// Returns the block's exponent.
template <Code code>
uint8_t encode_block(const float* __restrict values, const uint32_t* __restrict noise,
                     uint8_t* __restrict codes, size_t count) {
  const auto size_of = [](float value) {
    return std::min(std::bit_cast<int32_t>(value) & kWithoutSign, int32_t{kInfinity});
  };
  int32_t largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, size_of(values[i]));
  const int32_t base = base_of(code, largest >> 23);
  for (size_t i = 0; i < count; ++i) {
    const auto added = static_cast<int32_t>(noise[i] >> (32 - kDroppedBits));
    int32_t bits = std::max(((size_of(values[i]) + added) >> kDroppedBits) - base, 0);
    if constexpr (code == Code::with_sign) bits |= (std::bit_cast<int32_t>(values[i]) >> 24) & 128;
    codes[i] = static_cast<uint8_t>(bits);
  }
  return static_cast<uint8_t>(largest >> 23);
}

// A whole block's size is a constant, so that its loops are unrolled.
void for_each_block(size_t count, const auto& work) {
  vectorized([=] {
    size_t start = 0;
    for (; start + kCodeBlock <= count; start += kCodeBlock) work(start, kCodeBlock);
    if (start < count) work(start, count - start);
  });
}

at::Tensor in_memory_order(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

at::Tensor as_blocks(const at::Tensor& dense) {
  return at::constant_pad_nd(in_memory_order(dense), {0, -dense.numel() & (kBlock - 1)})
      .view({-1, kBlock});
}

at::Tensor bases_of(Code code, const at::Tensor& exponents) {
  const at::Tensor tops = exponents.to(at::kInt).add(1).mul_(kCodesInOctave);
  return tops.sub_(highest(code)).clamp_min_(0).unsqueeze(1);
}

}  // namespace

void decode(Code code, const uint8_t* codes, const uint8_t* exponents, float* values,
            size_t count) {
  for_each_block(count, [=](size_t start, size_t size) {
    const uint8_t exponent = exponents[start / kCodeBlock];
    if (code == Code::with_sign)
      return decode_block<Code::with_sign>(codes + start, exponent, values + start, size);
    decode_block<Code::positive>(codes + start, exponent, values + start, size);
  });
}

void encode(Code code, const float* values, const uint32_t* noise, uint8_t* codes,
            uint8_t* exponents, size_t count) {
  for_each_block(count, [=](size_t start, size_t size) {
    exponents[start / kCodeBlock] =
        code == Code::with_sign
            ? encode_block<Code::with_sign>(values + start, noise + start, codes + start, size)
            : encode_block<Code::positive>(values + start, noise + start, codes + start, size);
  });
}

at::Tensor decoded(Code code, const at::Tensor& codes, const at::Tensor& exponents) {
  const at::Tensor blocks = as_blocks(codes);
  const at::Tensor sizes = blocks.bitwise_and(highest(code));
  at::Tensor values = bases_of(code, exponents).add(sizes).mul_(1 << kDroppedBits).view(at::kFloat);
  if (code == Code::with_sign)
    values = at::where(blocks.ge(128), values.neg(), values).masked_fill_(sizes.eq(0), 0);
  return values.as_strided(codes.sizes(), codes.strides());
}

void encode(Code code, const at::Tensor& values, const at::Tensor& codes,
            const at::Tensor& exponents, const at::Tensor& noise, const at::Tensor& skips) {
  const at::Tensor blocks = as_blocks(at::empty_like(codes, at::kFloat).copy_(values));
  const at::Tensor sizes = blocks.view(at::kInt).bitwise_and(kWithoutSign).clamp_max_(kInfinity);
  const at::Tensor largest = sizes.amax(1).bitwise_right_shift_(23);
  const at::Tensor added = as_blocks(noise).bitwise_right_shift(32 - kDroppedBits);
  sizes.add_(added.bitwise_and_((1 << kDroppedBits) - 1)).bitwise_right_shift_(kDroppedBits);
  sizes.sub_(bases_of(code, largest)).clamp_min_(0);
  if (code == Code::with_sign) sizes.add_(blocks.signbit(), 128);
  const auto store = [&](const at::Tensor& target, const at::Tensor& given) {
    target.copy_(skips.defined() ? at::where(skips.ne(0), target, given) : given);
  };
  store(in_memory_order(codes), sizes.flatten().narrow(0, 0, codes.numel()));
  store(exponents, largest);
}

at::Tensor exponents_for(const at::Tensor& codes) {
  return codes.new_zeros({(codes.numel() + kBlock - 1) / kBlock});
}

}  // namespace fulmen::detail
