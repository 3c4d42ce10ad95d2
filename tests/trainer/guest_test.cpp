// fulmen inside a host whose other threads use LibTorch too.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>
#include <fulmen/plugins/precision_plugin.h>

#include <csignal>
#include <future>

#include "support/noise.h"
#include "support/program.h"
#include "support/regression.h"

namespace fulmen::test {
namespace {

struct NoisyRows : Dataset {
  int64_t size() const override { return 64; }
  Batch load(std::span<const int64_t> rows, uint64_t /*seed*/) const override {
    const Batch clean = regression_rows(rows.front(), rows.front() + std::ssize(rows));
    return {{"x", clean["x"] + at::randn_like(clean["x"])}, {"y", clean["y"]}};
  }
};

at::Tensor fitted(Regression& model, const std::shared_ptr<Spy>& spy = nullptr) {
  const DataLoader loader(std::make_shared<NoisyRows>(), {.batch_size = 4, .num_workers = 2});
  fit(model, loader, {.precision = "16-mixed", .max_epochs = 3}, spy);
  return model.flat_weights();
}

at::Tensor built_and_fitted() {
  Regression model(0.5);
  return fitted(model);
}

TEST(Guest, AFitHasTheSameBitsWhileOtherThreadsDrawSeedAndFit) {
  const at::Tensor alone = built_and_fitted();
  const Noise noise;
  auto other = std::async(std::launch::async, built_and_fitted);
  EXPECT_TRUE(built_and_fitted().equal(alone));
  EXPECT_TRUE(other.get().equal(alone));
}

TEST(Guest, AFitOnAnotherThreadGoesOnFromTheSeed) {
  const at::Tensor alone = built_and_fitted();
  Regression model(0.5);
  const Noise noise(/*seeds=*/false);
  EXPECT_TRUE(std::async(std::launch::async, [&] { return fitted(model); }).get().equal(alone));
}

TEST(Guest, ASessionHasTheSameBitsOnAnyThreads) {
  const auto train = [](bool moves) {
    Regression model(0.5);
    Trainer trainer(quiet());
    FitSession session = trainer.start_fit(model);
    for (int64_t batch = 0; batch < 8; ++batch) {
      std::async(moves ? std::launch::async : std::launch::deferred, [&] {
        session.train(regression_rows(4 * batch, 4 * batch + 4));
      }).get();
    }
    session.finish();
    return model.flat_weights();
  };
  const at::Tensor alone = train(false);
  const Noise noise;
  EXPECT_TRUE(train(true).equal(alone));
}

at::Tensor of_every_distribution() {
  const at::Tensor half = at::full({8}, 0.5);
  return at::cat({at::rand({8}),
                  at::randn({8}),
                  at::randint(99, {8}),
                  at::randperm(8),
                  at::bernoulli(half),
                  at::bernoulli(half, 0.5),
                  at::multinomial(half, 4),
                  at::poisson(half),
                  at::normal(half, half),
                  at::normal(0, 1, {8}),
                  at::dropout(half, 0.5, true),
                  std::get<0>(at::native_dropout(half, 0.5, true)),
                  at::rrelu(-half, 0.1, 0.3, true),
                  at::_standard_gamma(half),
                  at::_sample_dirichlet(half),
                  at::binomial(half * 20, half),
                  half.clone().exponential_(),
                  half.clone().cauchy_(),
                  half.clone().geometric_(0.5),
                  half.clone().log_normal_(),
                  at::rand({8}, at::detail::getDefaultCPUGenerator())});
}

TEST(Guest, ASeededThreadDrawsWhatLibTorchWould) {
  const at::Tensor wanted = std::async(std::launch::async, [] {
                              at::manual_seed(5);
                              return of_every_distribution();
                            }).get();
  const Noise noise;
  seed_everything(5);
  EXPECT_TRUE(of_every_distribution().equal(wanted));
}

TEST(Guest, OtherThreadsDoNotRepeatASeededThreadsNumbers) {
  seed_everything(5);
  const at::Tensor own = at::rand({8});
  EXPECT_FALSE(std::async(std::launch::async, [] { return at::rand({8}); }).get().equal(own));
}

TEST(Guest, AHookCanSeedItsRun) {
  std::vector<double> draws;
  const auto spy = std::make_shared<Spy>();
  spy->epoch_end = [&](Context& /*context*/) {
    at::manual_seed(9);
    draws.push_back(at::rand({}).item<double>());
  };
  const Noise noise;
  Regression model;
  fitted(model, spy);
  const auto wanted = at::rand({}, at::detail::createCPUGenerator(9)).item<double>();
  EXPECT_THAT(draws, ElementsAre(wanted, wanted, wanted));
}

TEST(Guest, TheNextFitGoesOnWithOtherNumbers) {
  std::vector<double> draws;
  const auto spy = std::make_shared<Spy>();
  spy->epoch_end = [&](Context& /*context*/) { draws.push_back(at::rand({}).item<double>()); };
  Probe probe;
  seed_everything(2);
  for (int count = 0; count < 2; ++count) fit(probe, gradients_of({1}), {}, spy);
  const at::Generator plain = at::detail::createCPUGenerator(2);
  const auto first = at::rand({}, plain).item<double>();
  EXPECT_THAT(draws, ElementsAre(first, at::rand({}, plain).item<double>()));
}

TEST(Guest, AppRunGivesBackWhatItTook) {
  const c10::Allocator* allocator = c10::GetCPUAllocator();
  const auto handler = std::signal(SIGTERM, SIG_IGN);
  at::manual_seed(11);
  const TempDir root;
  EXPECT_TRUE(succeeded(run_in(
      root, "fit", mlp_config(),
      {"--trainer.deterministic=true", "--weights_path=null", "--model.sizes=[49, 2000, 10]"})));
  EXPECT_EQ(c10::GetCPUAllocator(), allocator);
  EXPECT_EQ(std::signal(SIGTERM, handler), SIG_IGN);
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  EXPECT_TRUE(at::rand({4}).equal(at::rand({4}, at::detail::createCPUGenerator(11))));
}

struct FailingPlugin : PrecisionPlugin {
  explicit FailingPlugin(std::string function) : failing(std::move(function)) {}
  void call(std::string_view function) const {
    if (function == failing) throw std::runtime_error("out of luck");
  }

  void convert_module(torch::nn::Module& /*module*/) override { call("convert_module"); }
  void enter_forward(ForwardScope& /*scope*/) override { call("enter_forward"); }
  void after_step() override { call("after_step"); }
  std::optional<at::ScalarType> autocast_dtype() const override {
    call("autocast_dtype");
    return {};
  }
  std::unique_ptr<LossScaler> make_loss_scaler() const override {
    call("make_loss_scaler");
    return nullptr;
  }
  bool converts_input(const std::string& /*name*/) const override {
    call("converts_input");
    return true;
  }
  at::Tensor convert_input(const at::Tensor& input) const override {
    call("convert_input");
    return input;
  }
  State state_dict() const override {
    call("state_dict");
    return {};
  }
  void load_state_dict(const State& /*state*/) override { call("load_state_dict"); }

  std::string failing;
};

TEST(Guest, AnErrorInAPluginNamesIt) {
  const TempDir root;
  const auto resume = [&](const std::string& function, int64_t epochs) {
    Probe probe;
    Trainer(saving_in(root.path(), {.max_epochs = epochs,
                                    .plugins = {std::make_shared<FailingPlugin>(function)}}))
        .fit(probe, gradients_of({1}), {}, {.ckpt_path = "last"});
  };
  resume("", 1);
  for (const std::string function :
       {"convert_module", "enter_forward", "after_step", "autocast_dtype", "make_loss_scaler",
        "converts_input", "convert_input", "state_dict", "load_state_dict"}) {
    EXPECT_THAT(stderr_of([&] { error_of<std::runtime_error>([&] { resume(function, 2); }); }),
                HasSubstr("FailingPlugin::" + function + " failed"));
  }
}

}  // namespace
}  // namespace fulmen::test
