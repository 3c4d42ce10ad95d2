#include "support/kernels.h"

namespace fulmen::test {
namespace {

class FastProducts : public OnFastGemm {};

// The same sizes, laid out in each way that a model may pass them.
Tensors layouts_of(int64_t rows, int64_t columns) {
  return {at::randn({rows, columns}), at::randn({columns, rows}).t(),
          at::randn({rows + 2, columns + 5}).narrow(0, 1, rows).narrow(1, 3, columns),
          at::randn({rows, columns, 2}).select(2, 1), at::randn({columns}).expand({rows, columns})};
}

TEST_F(FastProducts, AgreeWithLibTorchInEveryLayout) {
  seed_everything(0);
  for (const auto& [rows, inner, columns] : {std::array{131, 97, 113}, {9, 15001, 8}, {3, 5, 7}}) {
    for (const at::Tensor& left : layouts_of(rows, inner)) {
      for (const at::Tensor& right : layouts_of(inner, columns))
        expect_fast(rows > 3, [](const Tensors& in) { return in[0].mm(in[1]); }, {left, right});
    }
  }
}

TEST_F(FastProducts, AddABiasOfAnyShapeWithItsFactors) {
  seed_everything(0);
  for (const at::Tensor& bias :
       {at::randn({113}), at::randn({131, 1}), at::randn({113, 131}).t(), at::randn({})}) {
    for (const auto& factors : {std::pair(1.0, 1.0), {0.5, 1.0}, {1.0, -2.0}}) {
      expect_fast(factors == std::pair(1.0, 1.0),
                  [&](const Tensors& in) {
                    return at::addmm(in[0], in[1], in[2], factors.first, factors.second);
                  },
                  {bias, at::randn({131, 97}), at::randn({97, 113})});
    }
  }
}

TEST_F(FastProducts, AgreeWithLibTorchInALargeLinearLayer) {
  seed_everything(0);
  const Tensors operands = {at::randn({3, 173, 523}), at::randn({509, 523}), at::randn({509})};
  expect_fast(true, [](const Tensors& in) { return at::linear(in[0], in[1], in[2]); }, operands);
  expect_fast(true, [](const Tensors& in) { return at::linear(in[0], in[1]); }, operands);
}

TEST_F(FastProducts, TakeBatchesOfManySmallOrFewLargeMatrices) {
  seed_everything(0);
  for (const auto& [count, side] : {std::pair(37, 33), {1, 131}, {2, 259}}) {
    const at::Tensor left = at::randn({side, count, side + 2}).transpose(0, 1);
    const at::Tensor right = at::randn({side + 1, side + 2}).t().expand({count, -1, -1});
    expect_fast(true, [](const Tensors& in) { return in[0].bmm(in[1]); }, {left, right});
    expect_fast(true, [](const Tensors& in) { return at::baddbmm(in[0], in[1], in[2]); },
                {at::randn({count, 1, side + 1}), left, right});
  }
}

TEST_F(FastProducts, HaveASecondDerivative) {
  seed_everything(0);
  expect_fast(
      true, [](const Tensors& in) { return at::linear(in[0], in[1], in[2]).square(); },
      {at::randn({3, 47, 97}), at::randn({113, 97}), at::randn({113})}, /*order=*/2);
}

TEST_F(FastProducts, LeaveErrorsToLibTorch) {
  const at::Tensor square = at::ones({128, 128});
  const auto error = [](const auto& compute) {
    return error_of<c10::Error>([&] { in_a_step(compute); });
  };
  EXPECT_THAT(error([&] { return square.mm(at::ones({129, 128})); }),
              HasSubstr("cannot be multiplied"));
  EXPECT_THAT(error([&] { return square.mm(square.to(at::kDouble)); }), HasSubstr("same dtype"));
  EXPECT_THAT(error([&] { return at::addmm(at::ones({3}), square, square); }), HasSubstr("size"));
}

}  // namespace
}  // namespace fulmen::test
