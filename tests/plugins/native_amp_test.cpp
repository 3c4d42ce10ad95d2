#include <fulmen/plugins/native_amp.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include <sstream>

#include "support/training.h"

namespace fulmen::test {
namespace {

class OwnLoop : public testing::Test {
 protected:
  void backward(double gradient, double weight = 1) {
    amp.backward(amp.forward([&] { return model.w * gradient; }), weight);
  }

  Probe model;
  torch::optim::SGD optimizer{model.parameters(), 1};
  NativeAmp amp{model, optimizer};
};

TEST_F(OwnLoop, ClipsTrueGradientsEitherWay) {
  backward(10);
  EXPECT_EQ(amp.clip_grad_norm(1), 10);
  EXPECT_NEAR(model.w.grad().item<double>(), 1, 1e-6);
  EXPECT_TRUE(amp.step().applied());
  backward(10);
  amp.step([](Gradients& gradients) { gradients.clip_by_norm(2); });
  backward(10);
  amp.clip_grad_value(8);
  amp.clip_grad_norm(4);
  EXPECT_EQ(amp.step().grad_norm, 10);
  EXPECT_NEAR(model.moved(), 7, 1e-5);
}

TEST_F(OwnLoop, AveragesSeveralBackwardPasses) {
  backward(2);
  backward(6, 3);
  amp.step();
  EXPECT_NEAR(model.moved(), 5, 1e-6);
}

TEST_F(OwnLoop, SkipsAnOverflowAndLowersTheScale) {
  backward(1e36);
  EXPECT_TRUE(std::isnan(amp.clip_grad_norm(1)));
  EXPECT_EQ(amp.step().kind, StepOutcome::Kind::non_finite);
  EXPECT_EQ(model.moved(), 0);

  Probe later;
  torch::optim::SGD other(later.parameters(), 1);
  NativeAmp resumed(later, other);
  resumed.load_state_dict(amp.state_dict());
  EXPECT_EQ(resumed.loss_scale(), 32768);
}

TEST_F(OwnLoop, SaysWhichCallItExpected) {
  EXPECT_THAT(error_of([&] { amp.clip_grad_norm(1); }),
              HasSubstr("clip_grad_norm() was called out of order. Expected backward()"));
  backward(1);
  amp.clip_grad_norm(5);
  EXPECT_THAT(error_of([&] { backward(1); }),
              HasSubstr("backward() was called out of order. Expected step()"));
  EXPECT_THAT(error_of([&] { amp.step([&](Gradients& /*gradients*/) { amp.step(); }); }),
              HasSubstr("Expected the hook to return"));
  amp.step();
  EXPECT_THAT(error_of([&] { amp.step(); }),
              HasSubstr("step() was called out of order. Expected backward()"));
  EXPECT_EQ(model.moved(), 1);
}

TEST_F(OwnLoop, CatchesALeftoverClip) {
  backward(10);
  torch::nn::utils::clip_grad_norm_(model.parameters(), 1);
  EXPECT_THAT(error_of([&] { amp.step(); }),
              HasSubstr("'w' was altered while it was still multiplied"));
}

TEST_F(OwnLoop, CoversAGroupThatIsAddedLater) {
  backward(1);
  amp.step();
  const at::Tensor late = at::zeros({1}).requires_grad_();
  optimizer.add_param_group(std::vector{late});
  amp.backward(late * 3);
  amp.step();
  EXPECT_EQ(late.item<double>(), -3);
}

TEST(OwnLoopExample, DiffersFromThePlainLoopInFiveLines) {
  const std::string plain = read_text(source_path("examples/plain_loop.cpp"));
  std::istringstream lines(read_text(source_path("examples/amp_loop.cpp")));
  int changed = 0;
  for (std::string line; std::getline(lines, line);)
    changed += plain.find(line + "\n") == std::string::npos ? 1 : 0;
  EXPECT_EQ(changed, 5);
}

}  // namespace
}  // namespace fulmen::test
