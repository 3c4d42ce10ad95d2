#include <ATen/record_function.h>
#include <fulmen/backend/engine.h>
#include <fulmen/cli/layer_probe.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/random.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/finiteness.h>
#include <fulmen/precision/operand_types.h>
#include <fulmen/trainer/module.h>
#include <torch/csrc/autograd/graph_task.h>

namespace fulmen::detail {
namespace {

at::Tensor first_tensor(const Operands& results) {
  return !results.empty() && results.front().isTensor() ? results.front().toTensor() : at::Tensor();
}

// The backward pass fills it in. Null if the result gets no gradient.
std::shared_ptr<at::Tensor> future_gradient(const at::Tensor& result) {
  if (!result.requires_grad() || result.is_leaf()) return nullptr;
  auto gradient = std::make_shared<at::Tensor>();
  result.register_hook([gradient](const at::Tensor& given) {
    if (given.defined()) *gradient = given.clone();
  });
  return gradient;
}

}  // namespace

void LayerProbe::on_fit_start(Context& context) {
  run_dir_ = context.run_dir();
  device_ = context.device();
  for (ShadowPrecision& shadow : shadows_) shadow.attach(context.module());
}

void LayerProbe::on_train_batch_start(Context& /*context*/, const Batch& batch, int64_t /*index*/) {
  for (ShadowPrecision& shadow : shadows_) shadow.begin_batch(batch);
}

void LayerProbe::enter_forward(ForwardScope& scope) {
  const bool is_recomputation = torch::autograd::get_current_graph_task_id() != -1;
  if (!c10::GradMode::is_enabled() || is_recomputation) return;
  intercept(scope, this);
  // `x.to(kFloat)` does nothing in this fit, so only the profiler's hook sees it.
  const auto see_cast = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    auto* probe = dynamic_cast<LayerProbe*>(active_interceptor());
    const auto given = call.inputs();
    if (probe != nullptr && std::string_view(call.name()) == "aten::to" && given[1].isInt() &&
        given[1].toScalarType() == at::kFloat) {
      for (ShadowPrecision& shadow : probe->shadows_) shadow.mark(given[0].toTensor(), at::kFloat);
    }
    return nullptr;
  };
  struct Subscription {
    ~Subscription() { at::removeCallback(handle); }
    at::CallbackHandle handle;
  };
  scope.enter<Subscription>(at::addThreadLocalCallback(
      at::RecordFunctionCallback(see_cast).needsInputs(true).scopes({at::RecordScope::FUNCTION})));
}

void LayerProbe::on_before_backward(Context& /*context*/, const Loss& loss) {
  if (is_finite(loss.value)) return;
  throw InputError(
      "the loss is not finite in float32, so there is nothing to compare with. Run fit, which "
      "names the cause.");
}

void LayerProbe::on_after_backward(Context& /*context*/) {
  // As in any backward pass; it also widens what a CPU cannot do in 16 bits.
  const AutocastGuard no_autocast(device_.type(), std::nullopt);
  for (ShadowPrecision& shadow : shadows_) shadow.compare_gradients();
}

void LayerProbe::run(const Operation& operation, Operands& operands, Compute compute) {
  const State random = operation.is_random ? random_state(device_) : State();
  const auto first_result = [&](Operands given) {
    restore_random_state(random, device_);
    copy_what_is_written(operation, given);
    compute(given);
    return first_tensor(given);
  };

  // What is written in place must be read first.
  const Operands before = operands;
  at::Tensor result;
  if (operation.is_in_place) {
    const c10::AutoGradMode no_grad(false);
    result = first_result(before);
  } else {
    compute(operands);
    result = first_tensor(operands);
  }
  if (result.defined() && result.scalar_type() == at::kFloat && result.numel() > 0) {
    const std::shared_ptr<at::Tensor> gradient = future_gradient(result);
    // Recomputation is to keep nothing of the shadows'.
    const Assignment as_usual(saved_hooks_factory(), nullptr);
    const State after = operation.is_random ? random_state(device_) : State();
    for (ShadowPrecision& shadow : shadows_)
      shadow.follow({operation, first_result, before, result, gradient});
    restore_random_state(after, device_);
  }
  if (operation.is_in_place) compute(operands);
}

std::vector<std::vector<LayerError>> LayerProbe::ranking() const {
  std::vector<std::vector<LayerError>> all;
  all.reserve(shadows_.size());
  for (const ShadowPrecision& shadow : shadows_) all.push_back(shadow.ranking());
  return all;
}

}  // namespace fulmen::detail
