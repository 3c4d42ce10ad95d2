// An optimizer steps only inside fulmen's step.
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/plugins/native_amp.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim.h>
#include <torch/serialize.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

using AnyOptimizer = std::unique_ptr<torch::optim::Optimizer>;

// Leaves no trace in a version counter or in `state()`.
struct SignDescent final : torch::optim::Optimizer {
  explicit SignDescent(std::vector<at::Tensor> weights)
      : Optimizer(std::move(weights), std::make_unique<torch::optim::SGDOptions>(0.125)) {}
  at::Tensor step(LossClosure /*closure*/ = nullptr) override {
    for (const at::Tensor& weight : param_groups_[0].params()) {
      if (weight.grad().defined()) weight.data().sub_(weight.grad().sign(), 0.125);
    }
    return {};
  }
};

// Never looks at its own groups.
struct Wrapper : torch::optim::Optimizer {
  explicit Wrapper(const std::vector<at::Tensor>& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1)), inner(weights, 1) {}
  at::Tensor step(LossClosure /*closure*/ = nullptr) override { return inner.step(); }
  torch::optim::SGD inner;
};

AnyOptimizer optimizer_named(const std::string& name, const std::vector<at::Tensor>& weights) {
  if (name == "own") return std::make_unique<SignDescent>(weights);
  if (name == "wrapper") return std::make_unique<Wrapper>(weights);
  if (name == "sgd") return std::make_unique<torch::optim::SGD>(weights, 1);
  if (name == "adagrad") return std::make_unique<torch::optim::Adagrad>(weights);
  if (name == "adam_at_0") return std::make_unique<torch::optim::Adam>(weights, 0);
  return std::make_unique<SGD>(weights, SGDOptions{.lr = 1});
}

constexpr const char* kGuardedOptimizers[] = {"builtin", "sgd", "adagrad", "adam_at_0", "own"};

// Keeps a pointer to its optimizer, and runs `act` in the hook that `where` names.
struct Keeper : Probe {
  Keeper(std::string kind_of_optimizer, std::string hook)
      : kind(std::move(kind_of_optimizer)), where(std::move(hook)) {}

  Optimizers configure_optimizers() override {
    AnyOptimizer owned = optimizer_named(kind, parameters());
    optimizer = owned.get();
    return owned;
  }
  void in(std::string_view hook) const {
    if (hook == where) act();
  }
  Loss training_step(const Batch& batch, int64_t index) override {
    in("training_step");
    return Probe::training_step(batch, index);
  }
  void validation_step(const Batch& /*batch*/, int64_t /*index*/) override {
    in("validation_step");
  }
  void on_fit_start(Context& /*context*/) override { in("on_fit_start"); }
  void on_after_backward(Context& /*context*/) override { in("on_after_backward"); }
  void on_before_optimizer_step(Context& /*context*/, Gradients& /*gradients*/) override {
    in("on_before_optimizer_step");
  }
  void on_after_optimizer_step(Context& /*context*/, const StepOutcome& /*outcome*/) override {
    in("on_after_optimizer_step");
  }
  void on_train_batch_end(Context& /*context*/, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    in("on_train_batch_end");
  }
  void on_train_epoch_end(Context& /*context*/) override { in("on_train_epoch_end"); }
  void on_fit_end(Context& /*context*/) override { in("on_fit_end"); }
  State state_dict() const override {
    in("state_dict");
    return {};
  }

  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  std::string kind;
  std::string where;
  torch::optim::Optimizer* optimizer = nullptr;
  std::function<void()> act = [this] { optimizer->step(); };
};

class StrayStep : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, StrayStep, testing::ValuesIn(precisions()));

TEST_P(StrayStep, EndsTheRunWithTheClassAndTheHook) {
  for (const char* kind : kGuardedOptimizers) {
    for (const std::string hook :
         {"on_fit_start", "training_step", "on_after_backward", "on_before_optimizer_step",
          "on_after_optimizer_step", "on_train_batch_end", "validation_step", "on_train_epoch_end",
          "on_fit_end"}) {
      Keeper keeper(kind, hook);
      EXPECT_THAT(error_of([&] {
                    Trainer(quiet(tuned())).fit(keeper, gradients_of({0.125}), gradients_of({1}));
                  }),
                  HasSubstr("Keeper::" + hook + " called step() on optimizer 0"))
          << kind;
    }
  }
}

TEST_P(StrayStep, IsNotConfusedWithAChangeThatIsMadeOnPurpose) {
  for (const char* kind : {"builtin", "sgd", "own"}) {
    Keeper keeper(kind, "on_train_batch_end");
    const at::Tensor target = keeper.register_buffer("target", at::zeros({1}));
    torch::optim::SGD other(keeper.parameters(), 0);
    keeper.act = [&] {
      const c10::AutoGradMode no_grad(false);
      for (const at::Tensor& weight : keeper.optimizer->param_groups()[0].params())
        weight.clamp_(-1, -0.25);
      target.lerp_(keeper.w, 0.5);
      other.step();
      keeper.optimizer->zero_grad();
    };
    fit(keeper, gradients_of({0.125, 0.125}), tuned());
    EXPECT_EQ(keeper.moved(), 0.375) << kind;
    EXPECT_EQ(target.item<double>(), -0.25) << kind;
  }
}

TEST(StrayStepInAFit, IsCaughtAfterZeroGradAndThoughItsErrorIsSwallowed) {
  for (const char* kind : kGuardedOptimizers) {
    Keeper keeper(kind, "training_step");
    keeper.act = [&] {
      keeper.optimizer->zero_grad();
      keeper.w.sum().backward();
      error_of<std::exception>([&] { keeper.optimizer->step(); });
    };
    EXPECT_THAT(error_of([&] { fit(keeper, gradients_of({1}), {}); }),
                HasSubstr("Keeper::training_step called step()"))
        << kind;
  }
}

TEST(StrayStepInAFit, IsCaughtInAWrapperAndInACallThatIsNotVirtual) {
  Keeper wrapped("wrapper", "on_train_batch_end");
  Keeper direct("own", "on_train_batch_end");
  direct.act = [&] { dynamic_cast<SignDescent&>(*direct.optimizer).SignDescent::step(); };
  for (Keeper* keeper : {&wrapped, &direct}) {
    EXPECT_THAT(error_of([&] { fit(*keeper, gradients_of({1}), {}); }),
                HasSubstr("Keeper::on_train_batch_end called step()"));
  }
}

TEST_P(StrayStep, EndsTheRunThoughAWrapperHidesIt) {
  for (const std::string hook : {"on_after_backward", "on_before_optimizer_step",
                                 "on_after_optimizer_step", "on_train_epoch_end"}) {
    Keeper keeper("wrapper", hook);
    EXPECT_THAT(error_of([&] { fit(keeper, gradients_of({0.125}), tuned()); }),
                HasSubstr("Keeper::" + hook));
  }
  for (const char* hook : {"on_before_optimizer_step", "on_train_batch_end"}) {
    Keeper clamping("wrapper", hook);
    clamping.act = [&] { clamping.w.detach().clamp_(-1, -0.25); };
    fit(clamping, gradients_of({0.125, 0.125}), tuned());
    EXPECT_GE(clamping.moved(), 0.375) << hook;
  }
}

TEST(StrayStepInAFit, IsNotConfusedWithDecayOfTheWeightsThatHaveAGradient) {
  for (const char* kind : kGuardedOptimizers) {
    Keeper keeper(kind, "on_train_batch_end");
    keeper.act = [&] {
      for (const at::Tensor& weight : keeper.optimizer->param_groups()[0].params()) {
        if (weight.grad().defined()) weight.detach().mul_(0.5).clamp_(-1, 1);
      }
    };
    EXPECT_NO_THROW(fit(keeper, gradients_of({1, 1}), {})) << kind;
  }
}

TEST(StrayStepInAFit, IsCaughtInTheBackwardPass) {
  for (const char* kind : {"builtin", "sgd"}) {
    Keeper keeper(kind, "");
    keeper.w.register_hook([&](const at::Tensor& /*gradient*/) { keeper.optimizer->step(); });
    EXPECT_THAT(error_of([&] { fit(keeper, gradients_of({1}), {}); }),
                HasSubstr("a tensor's hook in the backward pass called step()"));
  }
}

TEST(StrayStepInAFit, IsInNoCheckpoint) {
  for (const std::string hook : {"on_train_batch_end", "state_dict"}) {
    const TempDir root;
    Keeper keeper("sgd", hook);
    keeper.act = [&] {
      if (keeper.context().global_step() < 2) return;
      keeper.optimizer->step();
      if (hook != "state_dict") keeper.context().save_checkpoint(root / "asked.safetensors", true);
    };
    Trainer trainer({.max_epochs = 3,
                     .default_root_dir = root.path(),
                     .callbacks = {made<ModelCheckpoint>({.save_on_exception = true})}});
    EXPECT_THAT(error_of([&] { trainer.fit(keeper, gradients_of({1})); }),
                HasSubstr("Keeper::" + hook + " called step()"));
    std::vector<double> saved;
    for (const fs::path& path : fs::recursive_directory_iterator(root.path())) {
      if (path.extension() == ".safetensors")
        saved.push_back(read_safetensors(path).tensor("model.w").item<double>());
    }
    EXPECT_THAT(saved, ElementsAre(-1, -1));
  }
}

TEST(StrayStepInAFit, IsCaughtInsideAClosure) {
  Probe probe;
  torch::optim::LBFGS* optimizer = nullptr;
  probe.optimizers = [&] {
    auto owned = std::make_unique<torch::optim::LBFGS>(probe.parameters());
    optimizer = owned.get();
    return owned;
  };
  int calls = 0;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    if (++calls == 2) optimizer->step([] { return at::ones({}); });
    return probe.w.sub(3).square().sum();
  };
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1}), {}); }),
              HasSubstr("Probe::training_step called step()"));
}

struct TwoLosses : ManualModule {
  Optimizers configure_optimizers() override {
    AnyOptimizer owned = optimizer_named("sgd", {b});
    second = owned.get();
    return Optimizers().add({optimizer_named("builtin", {a})}).add({std::move(owned)});
  }
  void manual_step(const Batch& /*batch*/, int64_t /*index*/,
                   ManualOptimization& optimization) override {
    body(optimization);
  }
  at::Tensor a = register_parameter("a", at::full({}, 2.0));
  at::Tensor b = register_parameter("b", at::full({}, 3.0));
  torch::optim::Optimizer* second = nullptr;
  std::function<void(ManualOptimization&)> body;
};

TEST_P(StrayStep, IsCaughtUnderManualOptimization) {
  TwoLosses module;
  module.body = [&](ManualOptimization& optimization) {
    optimization.manual_backward(module.a * module.b);
    module.second->step();
    optimization.step(0);
  };
  EXPECT_THAT(error_of([&] { fit(module, gradients_of({1}), tuned()); }),
              HasSubstr("TwoLosses::manual_step called step() on optimizer 1 (SGD)"));
  EXPECT_EQ(module.a.item<double>(), 2);
}

class ManualGraph : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, ManualGraph, testing::ValuesIn(precisions()));

TEST_P(ManualGraph, IsRetainedForASecondLoss) {
  TwoLosses module;
  module.body = [&](ManualOptimization& optimization) {
    const at::Tensor product = module.a * module.b;
    optimization.manual_backward(product, 0, {.retain_graph = true});
    optimization.manual_backward(-product, 1);
    optimization.step(0);
    optimization.step(1);
  };
  fit(module, gradients_of({1}), tuned());
  EXPECT_EQ(module.a.item<double>(), -1);
  EXPECT_EQ(module.b.item<double>(), 5);
}

TEST_P(ManualGraph, IsCreatedForAPenaltyOnAGradient) {
  TwoLosses module;
  module.body = [&](ManualOptimization& optimization) {
    optimization.manual_backward(module.a * module.b, 0, {.create_graph = true});
    const at::Tensor slope = module.a.grad().to(at::kFloat) / module.context().loss_scale();
    optimization.manual_backward(slope.square(), 1);
    optimization.step(0);
    optimization.step(1);
  };
  fit(module, gradients_of({1}), tuned());
  EXPECT_EQ(module.a.item<double>(), -1);
  EXPECT_EQ(module.b.item<double>(), -3);
}

TEST(StrayStepInAnOwnLoop, ThrowsOnceThereAreGradients) {
  for (const char* kind : kGuardedOptimizers) {
    for (const bool in_hook : {false, true}) {
      Probe model;
      const AnyOptimizer optimizer = optimizer_named(kind, model.parameters());
      NativeAmp amp(model, *optimizer);
      amp.backward(model.w.sum());
      const auto stray = [&] { error_of<std::exception>([&] { optimizer->step(); }); };
      if (!in_hook) stray();
      EXPECT_THAT(error_of([&] { amp.step([&](Gradients& /*gradients*/) { stray(); }); }),
                  HasSubstr("in place of optimizer.step()"))
          << kind;
    }
  }
}

TEST(StrayStepInAnOwnLoop, AfterTheStepThrowsOrDoesNothing) {
  for (const std::string kind : {"builtin", "sgd"}) {
    Probe model;
    const AnyOptimizer optimizer = optimizer_named(kind, model.parameters());
    {
      NativeAmp amp(model, *optimizer);
      amp.backward(model.w.sum());
      amp.step();
      EXPECT_THAT(error_of([&] { optimizer->step(); }),
                  HasSubstr(kind == "builtin" ? "Remove the call" : "(no error)"));
      EXPECT_EQ(model.moved(), 1);
    }
    model.w.sum().backward();
    optimizer->step();
    EXPECT_EQ(model.moved(), 2) << "Without the plugin, the optimizer is the loop's again.";
  }
}

TEST(StrayStepInAnOwnLoop, IsNotConfusedWithMaxNormOrAClamp) {
  torch::nn::Embedding model(torch::nn::EmbeddingOptions(2, 4).max_norm(1));
  model->weight.data().fill_(4);
  torch::optim::SGD optimizer(model->parameters(), 1);
  NativeAmp amp(*model, optimizer);
  for (const int64_t row : {0, 1})
    amp.backward(amp.forward([&] { return model(at::tensor({row})).sum() * 0; }));
  model->weight.data().clamp_max_(1);
  amp.step();
  EXPECT_TRUE(at::allclose(model->weight, at::full({2, 4}, 0.5)));
}

TEST(OwnLoopState, InAWindowIsACopyThatCanBeGoneBackTo) {
  Probe model;
  torch::optim::SGD optimizer(model.parameters(), 1);
  NativeAmp amp(model, optimizer);
  amp.backward(model.w.sum());
  const State saved = amp.state_dict();
  amp.backward(model.w.sum() * 7);
  amp.load_state_dict(saved);
  amp.step();
  EXPECT_EQ(model.moved(), 1);
}

TEST(StrayStepInAnOwnLoop, GuardLeavesTheOptimizerFitToSave) {
  Probe model;
  torch::optim::Adam optimizer(model.parameters());
  NativeAmp amp(model, optimizer);
  amp.backward(model.w.sum());
  amp.step();
  std::stringstream file;
  torch::save(optimizer, file);
  torch::optim::Adam fresh(model.parameters());
  torch::load(fresh, file);
  EXPECT_EQ(fresh.state().size(), 1);
}

}  // namespace
}  // namespace fulmen::test
