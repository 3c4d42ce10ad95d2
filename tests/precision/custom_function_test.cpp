// The types are those that torch.amp.custom_fwd and custom_bwd give in Python.
#include <torch/csrc/autograd/custom_function.h>

#include "support/overflowing.h"

namespace fulmen::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::vector<at::ScalarType> types_of_products;

at::Tensor noted_product(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor product = left.mm(right);
  types_of_products.push_back(product.scalar_type());
  return product;
}

struct OwnProduct : torch::autograd::Function<OwnProduct> {
  static at::Tensor forward(AutogradContext* context, at::Tensor left, at::Tensor right,
                            bool casts) {
    const auto amp = casts ? custom_fwd(context, at::kFloat, left, right) : custom_fwd(context);
    context->save_for_backward({left, right});
    return noted_product(left, right);
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const auto amp = custom_bwd(context);
    const variable_list saved = context->get_saved_variables();
    return {
        noted_product(gradients[0], saved[1].t()), noted_product(saved[0].t(), gradients[0]), {}};
  }
};

std::vector<double> losses_with_own_product(const std::string& precision, bool casts, double size) {
  types_of_products.clear();
  const DataLoader loader = in_fours(samples_times());
  ThreeLayers model([=](ThreeLayers& own, const at::Tensor& x) {
    return OwnProduct::apply(own.first(x) * size, own.second->weight * size, casts);
  });
  stderr_of([&] { fit(model, loader, {.precision = precision, .amp = {.init_scale = 256}}); });
  return model.losses();
}

TEST(CustomFunction, ComputesBothPassesInTheForwardPassesType) {
  const std::vector<double> wanted = losses_with_own_product("32-true", false, 1);
  for (const auto& [precision, type] :
       {std::pair("16-mixed", at::kHalf), std::pair("O2", at::kHalf),
        std::pair("bf16-mixed", at::kBFloat16)}) {
    for (const bool casts : {false, true}) {
      EXPECT_THAT(losses_with_own_product(precision, casts, 1),
                  testing::Pointwise(testing::DoubleNear(0.05), wanted));
      EXPECT_THAT(types_of_products, testing::Each(casts ? at::kFloat : type)) << precision;
    }
  }
}

TEST(CustomFunction, FollowsTheCureOfAnOverflow) {
  const std::vector<double> wanted = losses_with_own_product("32-true", false, 1e3);
  for (const char* precision : {"16-mixed", "O2"}) {
    EXPECT_THAT(losses_with_own_product(precision, false, 1e3),
                testing::Pointwise(testing::DoubleNear(0.02), wanted));
    EXPECT_THAT(types_of_products, testing::Each(at::kFloat)) << precision;
  }
}

}  // namespace
}  // namespace fulmen::test
