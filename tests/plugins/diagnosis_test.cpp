// A step that is skipped says where its NaN came from.
#include "support/overflowing.h"
#include "support/ranks.h"

namespace fulmen::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class NonFinite : public testing::TestWithParam<std::string> {
 protected:
  // All that the fit says, and its error.
  static std::string said_in(ThreeLayers::Between between, const DataLoader& loader) {
    ThreeLayers model(std::move(between));
    std::string error;
    const TrainerOptions options{.precision = GetParam(), .amp = {.loss_scale = 16}};
    return stderr_of([&] { error = error_of([&] { fit(model, loader, options); }); }) + error;
  }
};
INSTANTIATE_TEST_SUITE_P(In, NonFinite, testing::Values("32-true", "16-mixed", "O2", "bf16-true"));

TEST_P(NonFinite, DataIsNamedBySampleAndTensorAndIsNoOverflow) {
  for (const auto& [name, value, text] :
       {std::tuple("x", kNan, "NaN in 'x'"), std::tuple("y", kNan, "NaN in 'y'"),
        std::tuple("x", HUGE_VAL, "an infinity in 'x'")}) {
    const Batch samples = samples_times();
    samples[name][37][0] = value;
    const std::string said =
        said_in(both_layers, DataLoader(samples, {.batch_size = 4, .shuffle = true}));
    EXPECT_THAT(said, HasSubstr(std::string("sample 37 of the data has ") + text));
    EXPECT_THAT(said, Not(HasSubstr("overflowed")));
  }
}

TEST_P(NonFinite, ForwardPassIsNamedByOperationAndLayer) {
  const auto logarithm = [](ThreeLayers& model, const at::Tensor& x) {
    return model.second(model.first(x).log());
  };
  const std::string said = said_in(logarithm, in_fours(samples_times()));
  EXPECT_THAT(said, HasSubstr("in the forward pass, log after 'first' gave NaN"));
  EXPECT_THAT(said, Not(HasSubstr("overflowed")));
}

TEST_P(NonFinite, BackwardPassIsNamedByNodeAndLayer) {
  const auto root_of_zero = [](ThreeLayers& model, const at::Tensor& x) {
    return model.second(model.first(x).mul(0).sqrt() + x);
  };
  EXPECT_THAT(said_in(root_of_zero, in_fours(samples_times())),
              HasSubstr("in the backward pass, SqrtBackward0 after 'first' gave an infinity"));
}

TEST_P(NonFinite, ValidationDataIsNamedToo) {
  const Batch samples = samples_times();
  samples["x"][21][3] = kNan;
  ThreeLayers model(both_layers);
  EXPECT_THAT(stderr_of([&] {
                Trainer(quiet({.precision = GetParam()})).validate(model, in_fours(samples));
              }),
              HasSubstr("val_loss is not finite: sample 21 of the data has NaN in 'x'"));
}

TEST(NonFiniteData, InEachEpochDoesNotWearTheLossScaleDown) {
  const Batch samples = samples_times();
  samples["x"][21][3] = kNan;
  ThreeLayers model(both_layers);
  Metrics last;
  stderr_of([&] {
    last = fit(model, in_fours(samples),
               {.precision = "16-mixed", .amp = {.init_scale = 1024}, .max_epochs = 12});
  });
  // Five epochs have begun by the 50th step.
  EXPECT_EQ(last.at("loss_scale"), 1024 / 32);
}

using NonFiniteOnRanks = OnRanks;

TEST_F(NonFiniteOnRanks, IsToldByRankZero) {
  if (!is_rank_of(2)) return;
  const Batch samples = samples_times();
  samples["x"][9][0] = kNan;
  ThreeLayers model(both_layers);
  const std::string said = stderr_of([&] { fit(model, in_fours(samples), {}); });
  EXPECT_EQ(said.find("on rank 1, sample 9 of the data has NaN in 'x'") != std::string::npos,
            rank() == 0)
      << said;
}

}  // namespace
}  // namespace fulmen::test
