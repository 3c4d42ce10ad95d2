#include <fulmen/plugins/native_amp.h>

#include "support/regression.h"

namespace fulmen::test {
namespace {

// After each step, the scale is multiplied by the gradient's norm.
struct TimesNorm : LossScaler {
  double scale() const override { return value; }
  void update(bool overflowed, double grad_norm) override {
    value *= overflowed ? 0.25 : grad_norm;
  }
  State state_dict() const override {
    State state;
    state.set_number("value", value);
    return state;
  }
  void load_state_dict(const State& state) override { value = state.number("value"); }

  double value = 8;
};

template <class Scaler>
struct AmpWith : NativeAmp {
  using NativeAmp::NativeAmp;
  std::unique_ptr<LossScaler> make_loss_scaler() const override {
    return std::make_unique<Scaler>();
  }
};

template <class Plugin>
TrainerOptions with_plugin(TrainerOptions options = {}) {
  options.plugins = {std::make_shared<Plugin>()};
  return options;
}

TEST(OwnScaler, ChoosesTheScaleAndResumes) {
  const TempDir root;
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  for (const int64_t steps : {2, 4}) {
    Trainer(with_plugin<AmpWith<TimesNorm>>(
                saving_in(root.path(), {.max_steps = steps, .callbacks = {spy}})))
        .fit(probe, gradients_of({2, kNan, 4, 1}), {}, {.ckpt_path = "last"});
  }
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(8, 16, 4, 16));
  EXPECT_EQ(probe.w.item<double>(), -7);
}

TEST(OwnScaler, WithoutAStateIsNotResumedOnceItHasMoved) {
  struct OnlyDown : LossScaler {
    double scale() const override { return value; }
    void update(bool overflowed, double /*grad_norm*/) override { value /= overflowed ? 2 : 1; }
    double value = 8;
  };
  const TempDir root;
  Probe probe;
  const auto fit_until = [&](int64_t steps) {
    Trainer(with_plugin<AmpWith<OnlyDown>>(saving_in(root.path(), {.max_steps = steps})))
        .fit(probe, gradients_of({1, kNan, 1}), {}, {.ckpt_path = "last"});
  };
  fit_until(1);
  fit_until(2);
  EXPECT_THAT(error_of<InputError>([&] { fit_until(3); }),
              HasSubstr("OnlyDown had brought the loss scale to 4, but has no state_dict"));
}

TEST(OwnScaler, ServesAnOwnLoop) {
  Probe probe;
  SGD optimizer(probe.parameters(), {.lr = 1});
  AmpWith<TimesNorm> amp(probe, optimizer);
  amp.backward(amp.forward([&] { return 3 * probe.w.sum(); }));
  EXPECT_EQ(probe.w.grad().item<double>(), 24);
  amp.step();
  EXPECT_EQ(amp.loss_scale(), 24);
  EXPECT_EQ(probe.w.item<double>(), -3);
}

TEST(OwnScaler, IsNamedWhenItBreaksItsContract) {
  struct Boastful : TimesNorm {
    std::optional<double> next_scale(bool /*overflowed*/) const override { return value; }
  };
  Probe probe;
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({0}), with_plugin<AmpWith<TimesNorm>>()); }),
              HasSubstr("TimesNorm::scale returned 0"));
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({2}), with_plugin<AmpWith<Boastful>>()); }),
              HasSubstr("Boastful::next_scale announced 8, but update chose 16"));
}

// Written as an outsider would write bf16 weights with masters, on the base class.
struct OwnCast : PrecisionPlugin {
  void convert_module(torch::nn::Module& module) override {
    cast_module(module, {.weights = at::kBFloat16, .master_weights = true});
  }
  bool converts_input(const std::string& name) const override { return name != "y"; }
  void after_step() override { ++steps; }
  int steps = 0;
};

TEST(OwnPlugin, CanDoWhatABuiltInDoes) {
  const DataLoader rows(regression_rows(0, 12), {.batch_size = 4});
  Regression built_in;
  fit(built_in, rows, {.precision = "bf16-true", .amp = {.master_weights = true}});
  Regression own;
  const auto plugin = std::make_shared<OwnCast>();
  fit(own, rows, {.plugins = {plugin}});
  EXPECT_TRUE(own.flat_weights().equal(built_in.flat_weights()));
  EXPECT_EQ(plugin->steps, 3);
}

TEST(OwnPlugin, IsNamedWhenItStepsOrTurnsGradientsOff) {
  static torch::optim::Optimizer* optimizer = nullptr;
  struct Twice : PrecisionPlugin {
    void after_step() override { optimizer->step(); }
  };
  struct NoGrad : PrecisionPlugin {
    void enter_forward(ForwardScope& scope) override { scope.enter<c10::AutoGradMode>(false); }
  };
  Probe probe;
  probe.optimizers = [&]() -> Optimizers {
    auto sgd = std::make_unique<SGD>(probe.parameters(), SGDOptions{.lr = 1});
    optimizer = sgd.get();
    return sgd;
  };
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1}), with_plugin<Twice>()); }),
              HasSubstr("Twice::after_step called step()"));
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1}), with_plugin<NoGrad>()); }),
              HasSubstr("NoGrad::enter_forward has turned gradients on or off"));
}

TEST(DeclaredHooks, AreTheOnlyOnesCalled) {
  struct Choosy : Spy {
    bool uses_hook(std::string_view name) const override {
      return name != "on_before_optimizer_step";
    }
  };
  Probe probe;
  const auto spy = std::make_shared<Choosy>();
  spy->before_step = [](Gradients& gradients) { gradients.skip_step("unasked"); };
  fit(probe, gradients_of({1}), {}, spy);
  EXPECT_EQ(spy->outcomes.size(), 1);
  EXPECT_EQ(probe.w.item<double>(), -1);
}

}  // namespace
}  // namespace fulmen::test
