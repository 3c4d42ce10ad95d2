// The user's code in and around the backward pass gives float32's step under a loss scale, or ends
// the run.
#include <fulmen/plugins/linear_backward.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/precision/recompute.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include "support/regression.h"

namespace fulmen::test {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;
using OnTensor = std::function<at::Tensor(const at::Tensor&)>;

at::Tensor clamped(const at::Tensor& gradient) { return gradient.clamp(-0.01, 0.01); }

// The identity, with a backward pass that the test chooses.
template <int kNumber>
struct Shaped : autograd::Function<Shaped<kNumber>> {
  inline static OnTensor rule;
  static at::Tensor forward(autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x.clone();
  }
  static variable_list backward(autograd::AutogradContext* /*context*/, const variable_list& up) {
    return {rule(up.front())};
  }
};

// Two layers with plain SGD, so that any factor on a gradient shows in the weights.
struct Net : Regression {
  Net() {
    optimizers = [this] { return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 0.125}); };
  }
  Net(const Net&) = delete;
  Net& operator=(const Net&) = delete;

  at::Tensor loss(const Batch& batch) {
    return at::mse_loss(second(on_hidden(first(batch["x"]).tanh())), batch["y"]);
  }
  Loss training_step(const Batch& batch, int64_t /*index*/) override { return loss(batch); }

  OnTensor on_hidden = [](const at::Tensor& hidden) { return hidden; };
};

struct ManualNet : ManualModule {
  Optimizers configure_optimizers() override { return net->optimizers(); }
  void manual_step(const Batch& batch, int64_t /*index*/, ManualOptimization& manual) override {
    manual.manual_backward(net->loss(batch));
    manual.step();
  }
  std::shared_ptr<Net> net = register_module("net", std::make_shared<Net>());
};

enum class Loop : uint8_t { trainer, accumulating, manual, host, own };

class BackwardCode : public testing::TestWithParam<std::tuple<std::string, Loop>> {
 protected:
  using Change = std::function<void(Net&)>;

  // The change of the weights over four batches.
  static at::Tensor train(const std::string& precision, const Change& change) {
    ManualNet manual;
    Net& net = *manual.net;
    const at::Tensor start = net.flat_weights();
    change(net);
    const Loop loop = std::get<1>(GetParam());
    const AmpOptions amp = precision == "32-true" ? AmpOptions() : AmpOptions{.init_scale = 1024};
    const TrainerOptions options =
        quiet({.precision = precision,
               .amp = amp,
               .accumulate_grad_batches = loop == Loop::accumulating ? 2 : 1});
    const DataLoader rows(regression_rows(0, 32), {.batch_size = 8});
    if (loop == Loop::own) {
      torch::optim::SGD optimizer(net.parameters(), 0.125);
      NativeAmp plugin(net, optimizer, precision == "32-true" ? AmpOptions{.enabled = false} : amp);
      for (int64_t row = 0; row < 32; row += 8) {
        plugin.backward(plugin.forward([&] { return net.loss(regression_rows(row, row + 8)); }));
        plugin.step();
      }
    } else if (loop == Loop::host) {
      FitSession session = Trainer(options).start_fit(net);
      for (int64_t row = 0; row < 32; row += 8) session.train(regression_rows(row, row + 8));
      session.finish();
    } else {
      Trainer(options).fit(loop == Loop::manual ? static_cast<Module&>(manual) : net, rows);
    }
    return net.flat_weights() - start;
  }

  static void expect_the_step_of_float32(const Change& change) {
    const at::Tensor exact = train("32-true", change);
    const auto size = exact.norm().item<double>();
    EXPECT_LT((train(std::get<0>(GetParam()), change) - exact).norm().item<double>(), 0.01 * size);
    EXPECT_GT((train("32-true", [](Net& /*net*/) {}) - exact).norm().item<double>(), 0.03 * size)
        << "The code under test must matter.";
  }
  static std::string error_with(const Change& change) {
    return error_of([&] { train(std::get<0>(GetParam()), change); });
  }
  static Change function_with(const OnTensor& rule) {
    return [rule](Net& net) {
      Shaped<0>::rule = rule;
      net.on_hidden = [](const at::Tensor& hidden) { return Shaped<0>::apply(hidden); };
    };
  }
  static Change on_hidden(const std::function<void(Net&, const at::Tensor&)>& act) {
    return [act](Net& net) {
      net.on_hidden = [act, &net](const at::Tensor& hidden) {
        act(net, hidden);
        return hidden;
      };
    };
  }
};

INSTANTIATE_TEST_SUITE_P(In, BackwardCode,
                         testing::Values(std::tuple("16-mixed", Loop::trainer),
                                         std::tuple("O2", Loop::accumulating),
                                         std::tuple("O2", Loop::manual),
                                         std::tuple("16-mixed", Loop::host),
                                         std::tuple("16-mixed", Loop::own)));

TEST_P(BackwardCode, HooksOnParametersSeeTrueGradientsOncePerPass) {
  int calls = 0;
  expect_the_step_of_float32([&](Net& net) {
    for (const at::Tensor& parameter : net.parameters()) parameter.register_hook(clamped);
    net.second->bias.register_hook([&](const at::Tensor& /*gradient*/) { ++calls; });
  });
  EXPECT_EQ(calls, 8);
  // From the third batch on.
  expect_the_step_of_float32([](Net& net) {
    net.on_hidden = [&net, batch = 0](const at::Tensor& hidden) mutable {
      if (++batch == 3) net.second->weight.register_hook(clamped);
      return hidden;
    };
  });
}

TEST_P(BackwardCode, HooksOnActivationsAndNodesSeeTrueGradients) {
  struct ClampInputs : autograd::FunctionPreHook {
    variable_list operator()(const variable_list& all) override { return {clamped(all.front())}; }
  };
  struct ClampSum : autograd::PostAccumulateGradHook {
    void operator()(const at::Tensor& parameter) override {
      parameter.grad().data().clamp_(-0.01, 0.01);
    }
  };
  expect_the_step_of_float32(
      on_hidden([](Net& /*net*/, const at::Tensor& hidden) { hidden.register_hook(clamped); }));
  expect_the_step_of_float32(on_hidden([](Net& /*net*/, const at::Tensor& hidden) {
    hidden.grad_fn()->add_pre_hook(std::make_unique<ClampInputs>());
  }));
  expect_the_step_of_float32(on_hidden([](Net& /*net*/, const at::Tensor& hidden) {
    hidden.grad_fn()->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
        [](const variable_list& out, const variable_list& in) -> variable_list {
          return {clamped(out.front()) - clamped(in.front()) / 2};
        }));
  }));
  expect_the_step_of_float32([](Net& net) {
    autograd::impl::set_post_acc_grad_hooks(net.second->weight, std::make_unique<ClampSum>());
  });
  expect_the_step_of_float32([](Net& net) {
    net.on_hidden = [&net](const at::Tensor& hidden) {
      const auto hooked = [](const at::Tensor& x) {
        at::Tensor inner = x.sin();
        inner.register_hook(clamped);
        return inner;
      };
      return recompute(net, hooked, hidden);
    };
  });
}

TEST_P(BackwardCode, RetainedGradientsAndThoseOfOtherLeavesAreTrue) {
  const auto seen_in = [](const std::string& precision) {
    at::Tensor kept;
    const at::Tensor outside = at::zeros({}).requires_grad_();
    train(precision, [&](Net& net) {
      net.on_hidden = [&](const at::Tensor& hidden) {
        kept = hidden + outside;
        kept.retain_grad();
        return kept;
      };
    });
    return at::cat({kept.grad().cpu().flatten(), outside.grad().flatten()});
  };
  EXPECT_TRUE(seen_in(std::get<0>(GetParam())).allclose(seen_in("32-true"), 0.02, 1e-3));
}

TEST_P(BackwardCode, AHookThatClipsOtherGradientsEndsTheRun) {
  EXPECT_THAT(error_with(on_hidden([](Net& net, const at::Tensor& hidden) {
                hidden.register_hook([&net](const at::Tensor& /*gradient*/) {
                  torch::nn::utils::clip_grad_norm_(net.parameters(), 0.01);
                });
              })),
              HasSubstr("a tensor's hook in the backward pass altered the gradient of"));
}

TEST_P(BackwardCode, LinearFunctionsWork) {
  expect_the_step_of_float32(function_with([](const at::Tensor& g) { return g * -0.3; }));
  expect_the_step_of_float32(function_with([](const at::Tensor& g) { return g * 1e-5; }));
  expect_the_step_of_float32(function_with([](const at::Tensor& g) { return g.neg_(); }));
  expect_the_step_of_float32(function_with(
      [](const at::Tensor& g) { return g.masked_fill(at::rand_like(g, at::kFloat).lt(0.5), 0); }));
}

TEST_P(BackwardCode, OtherFunctionsEndTheRunByName) {
  static int batches = 0;
  const std::vector<OnTensor> rules = {
      [](const at::Tensor& g) { return g.clamp(-1, 1); },
      [](const at::Tensor& g) { return g.clamp_(-1, 1); },
      [](const at::Tensor& g) { return g.sign(); },
      [](const at::Tensor& g) { return g / (g.norm() + 1e-6); },
      [](const at::Tensor& g) { return g + 0.01 * at::randn_like(g); },
      [](const at::Tensor& g) { return g.masked_fill(g.abs().lt(0.02), 0); },
      [](const at::Tensor& g) { return batches < 3 ? g : g.clamp(-1, 1); }};
  for (size_t number = 0; number < rules.size(); ++number) {
    batches = 0;
    const std::string error = error_with([&](Net& net) {
      Shaped<0>::rule = rules[number];
      net.on_hidden = [](const at::Tensor& hidden) {
        ++batches;
        return Shaped<0>::apply(hidden);
      };
    });
    EXPECT_THAT(error, HasSubstr("Shaped<0>::backward is not linear")) << number;
  }
}

TEST_P(BackwardCode, AFunctionWithABackwardPassOfItsOwnIsRunOnce) {
  expect_the_step_of_float32([](Net& net) {
    function_with([&net](const at::Tensor& g) {
      const c10::AutoGradMode with_grad(true);
      (net.gain * g.detach()).sum().backward();
      return -g;
    })(net);
  });
}

TEST_P(BackwardCode, AGradientPenaltyWorks) {
  expect_the_step_of_float32([](Net& net) {
    net.on_hidden = [&net](const at::Tensor& hidden) {
      const at::Tensor slope = autograd::grad({hidden.sum()}, {net.first->bias}, {}, {}, true)[0];
      return hidden * (slope / 8);
    };
  });
}

TEST_P(BackwardCode, APlainBackwardAheadOfFulmensEndsTheRun) {
  const Change plain = on_hidden(
      [](Net& net, const at::Tensor& /*hidden*/) { net.second->weight.square().sum().backward(); });
  EXPECT_THAT(error_with(plain), HasSubstr("second.weight' a gradient by a plain backward()"));
  if (std::get<1>(GetParam()) == Loop::manual) return;
  EXPECT_THAT(error_of([&] { train("32-true", plain); }), HasSubstr("by a plain backward()"));
}

TEST(OtherLeaves, LoseTheOverflowOfASkippedStep) {
  Probe probe;
  const at::Tensor outside = at::zeros({1}).requires_grad_();
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return ((probe.w + outside) * batch["g"]).sum();
  };
  fit(probe, gradients_of({kNan, 2, 3}), {.precision = "16-mixed"});
  EXPECT_EQ(outside.grad().item<double>(), 5);
}

TEST(PlainBackward, ThatIsClearedAwayOrMadeBetweenStepsDoesNoHarm) {
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    (5 * probe.w).sum().backward();
    probe.zero_grad(/*set_to_none=*/false);
    return Loss(probe.w.sum());
  };
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context& /*context*/) { (7 * probe.w).sum().backward(); };
  fit(probe, gradients_of({1, 1}), {.precision = "16-mixed"}, spy);
  EXPECT_EQ(probe.moved(), 2);

  probe.step = nullptr;
  EXPECT_THAT(
      error_of([&] { fit(probe, gradients_of({1, 1}), {.accumulate_grad_batches = 2}, spy); }),
      HasSubstr("between two batches of one step gave 'w' a gradient"));
}

TEST(Overflow, IsHiddenByNoClampAndNoFunction) {
  Shaped<0>::rule = [](const at::Tensor& g) { return g.nan_to_num(0, 0, 0); };
  for (const bool is_function : {false, true}) {
    Probe probe;
    if (is_function) {
      probe.step = [&](const Batch& batch, int64_t /*index*/) {
        return Loss((Shaped<0>::apply(probe.w) * batch["g"]).to(at::kFloat).sum());
      };
    } else {
      probe.w.register_hook([](const at::Tensor& g) { return g.clamp(-4, 4); });
    }
    const auto spy = std::make_shared<Spy>();
    fit(probe, gradients_of({2, 2}), {.precision = "O2", .amp = {.init_scale = 32768}}, spy);
    EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(32768, 16384));
    EXPECT_EQ(probe.moved(), 2);
  }
}

TEST(LinearBackward, IsCalledOnceIfVouchedForOrNotScaled) {
  assume_linear_backward<Shaped<1>>();
  int calls = 0;
  Shaped<0>::rule = Shaped<1>::rule = [&](const at::Tensor& g) {
    ++calls;
    return g;
  };
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return Shaped<1>::apply(probe.w); };
  fit(probe, gradients_of({1}), {.precision = "16-mixed"});
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return Shaped<0>::apply(probe.w); };
  fit(probe, gradients_of({1}), {.precision = "bf16-mixed"});
  EXPECT_EQ(calls, 2);
}

TEST(SparseGradients, AreTrueInAHook) {
  Probe probe;
  const at::Tensor table = probe.register_parameter("table", at::zeros({3, 1}));
  table.register_hook([](const at::Tensor& g) { return g * g.coalesce().values().max(); });
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss(3 * at::embedding(table, batch["g"].to(at::kLong), -1, false, true).sum());
  };
  fit(probe, gradients_of({2}), {.precision = "16-mixed"});
  EXPECT_EQ(table[2].item<double>(), -9);
}

TEST(UpdateFromScaledGradients, EndsTheRun) {
  for (const char* precision : {"16-mixed", "O2"}) {
    const TrainerOptions options = {
        .precision = precision, .amp = {.init_scale = 8}, .accumulate_grad_batches = 2};
    for (const bool is_in_fulmens_optimizer : {true, false}) {
      Probe probe;
      const at::Tensor other = probe.register_parameter("other", at::zeros({1}));
      if (!is_in_fulmens_optimizer)
        probe.optimizers = [&] { return std::make_unique<SGD>(std::vector{other}); };
      torch::optim::SGD second({probe.w}, 0.5);
      const auto spy = std::make_shared<Spy>();
      spy->after_backward = [&](Context& /*context*/) { second.step(); };
      EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1, 1}), options, spy); }),
                  HasSubstr("Spy::on_after_backward updated 'w' from its gradient"));
      spy->after_backward = nullptr;
      spy->batch_end = [&](Context& /*context*/) { probe.w.data().sub_(probe.w.grad()); };
      EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1, 1}), options, spy); }),
                  HasSubstr("Spy::on_train_batch_end updated 'w' from its gradient"));
    }
  }
  Probe model;
  torch::optim::SGD optimizer(model.parameters(), 1);
  NativeAmp amp(model, optimizer);
  amp.backward(model.w.sum());
  torch::optim::SGD(model.parameters(), 1).step();
  EXPECT_THAT(error_of([&] { amp.step(); }), HasSubstr("the loop updated 'w' from its gradient"));
}

TEST(UpdateFromScaledGradients, IsNotConfusedWithAClampAndALookInOtherHooks) {
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  spy->after_backward = [&](Context& /*context*/) { probe.w.data().sub_(8); };
  spy->batch_end = [&](Context& /*context*/) { EXPECT_TRUE(probe.w.grad().defined()); };
  fit(probe, gradients_of({1, 1}), {.precision = "16-mixed", .accumulate_grad_batches = 2}, spy);
  EXPECT_EQ(probe.moved(), 17);
}

TEST(WaitingGradients, AreGuardedWhileAnotherOptimizerSteps) {
  struct Pair : ManualModule {
    Optimizers configure_optimizers() override {
      return Optimizers()
          .add({std::make_unique<SGD>(std::vector{a})})
          .add({std::make_unique<SGD>(std::vector{b})});
    }
    void manual_step(const Batch& /*batch*/, int64_t /*index*/,
                     ManualOptimization& manual) override {
      manual.manual_backward(a + b);
      manual.step(0);
      manual.step(1);
    }
    void on_before_optimizer_step(Context& /*context*/, Gradients& /*gradients*/) override {
      torch::nn::utils::clip_grad_norm_(parameters(), 1);
    }
    at::Tensor a = register_parameter("a", at::zeros({}));
    at::Tensor b = register_parameter("b", at::zeros({}));
  } pair;
  EXPECT_THAT(error_of([&] { fit(pair, gradients_of({1}), {.precision = "16-mixed"}); }),
              HasSubstr("Pair::on_before_optimizer_step altered the gradient of 'b'"));
}

TEST(HalfConvertedLoop, Throws) {
  const Batch batch = regression_rows(0, 4);
  for (const bool has_forward : {true, false}) {
    Net net;
    torch::optim::SGD optimizer(net.parameters(), 0.125);
    NativeAmp amp(net, optimizer);
    const std::string error = error_of([&] {
      for (int step = 0; step < 2; ++step) {
        if (has_forward) {
          optimizer.zero_grad();
          amp.forward([&] { return net.loss(batch); }).backward();
          optimizer.step();
        } else {
          amp.backward(net.loss(batch));
          amp.step();
        }
      }
    });
    EXPECT_THAT(error, HasSubstr(has_forward ? "Expected this plugin's backward() and step()"
                                             : "Expected this plugin's forward()"));
  }
}

TEST(TwoPlugins, MayShareAGraph) {
  Probe one;
  Probe two;
  torch::optim::SGD first(one.parameters(), 1);
  torch::optim::SGD second(two.parameters(), 1);
  NativeAmp first_amp(one, first);
  NativeAmp second_amp(two, second);
  for (NativeAmp* amp : {&first_amp, &second_amp, &first_amp, &second_amp}) {
    amp->backward(amp->forward([&] { return one.w + 2 * two.w; }));
    amp->step();
  }
  EXPECT_EQ(one.moved(), 2);
  EXPECT_EQ(two.moved(), 4);
}

TEST(FailureInTheStep, IsPutDownToThePassOrTheClass) {
  struct Jammed : LossScaler {
    double scale() const override { return 2; }
    void update(bool /*overflowed*/, double /*grad_norm*/) override {
      throw std::logic_error("jam");
    }
  };
  struct JammedAmp : NativeAmp {
    std::unique_ptr<LossScaler> make_loss_scaler() const override {
      return std::make_unique<Jammed>();
    }
  };
  struct Stuck : torch::optim::SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure /*closure*/) override { throw std::logic_error("jam"); }
  };
  Probe probe;
  const auto said_with = [&](const TrainerOptions& options) {
    return stderr_of([&] {
      EXPECT_EQ(error_of<std::logic_error>([&] { fit(probe, gradients_of({1, 2}), options); }),
                "jam");
    });
  };
  EXPECT_THAT(said_with({.plugins = {std::make_shared<JammedAmp>()}}),
              HasSubstr("Jammed::update failed at step"));
  probe.optimizers = [&] { return std::make_unique<Stuck>(probe.parameters(), 1); };
  EXPECT_THAT(said_with({}), HasSubstr("Stuck::step failed at step 0 of epoch 0"));
  probe.optimizers = nullptr;
  probe.w.register_hook([](const at::Tensor& g) {
    if (g.item<double>() == 2) throw std::logic_error("jam");
  });
  EXPECT_THAT(said_with({.precision = "16-mixed"}),
              HasSubstr("The backward pass failed at step 1 of epoch 0"));
}

}  // namespace
}  // namespace fulmen::test
