#include <fulmen/backend/engine.h>
#include <fulmen/cli/layer_probe.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/random.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/finiteness.h>
#include <fulmen/trainer/module.h>
#include <torch/csrc/autograd/graph_task.h>

namespace fulmen::detail {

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
  if (c10::GradMode::is_enabled() && !is_recomputation) intercept(scope, this);
}

void LayerProbe::on_before_backward(Context& /*context*/, const Loss& loss) {
  if (is_finite(loss.value)) return;
  throw InputError(
      "the loss is not finite in float32, so there is nothing to compare with. Run fit, which "
      "names "
      "the cause.");
}

void LayerProbe::on_after_backward(Context& /*context*/) {
  // As in any backward pass; it also widens what a CPU cannot do in 16 bits.
  const AutocastGuard no_autocast(device_.type(), std::nullopt);
  for (ShadowPrecision& shadow : shadows_) shadow.compare_gradients();
}

void LayerProbe::run(const Operation& operation, Operands& operands, Compute compute) {
  const auto with_copies_of_written = [&](Operands given) {
    const bool has_state = operation.kind == Operation::Kind::batch_norm;
    for (size_t place = 0; place < given.size(); ++place) {
      const bool is_written =
          has_state ? place == 3 || place == 4 : operation.is_in_place && place == 0;
      if (is_written && given[place].isTensor() && given[place].toTensor().defined())
        given[place] = given[place].toTensor().detach().clone();
    }
    return given;
  };
  const State random = operation.is_random ? random_state(device_) : State();
  const auto first_result = [&](Operands given) {
    restore_random_state(random, device_);
    given = with_copies_of_written(std::move(given));
    compute(given);
    return !given.empty() && given.front().isTensor() ? given.front().toTensor() : at::Tensor();
  };

  // What is written in place must be read first.
  const Operands before = operands;
  at::Tensor result;
  if (operation.is_in_place) {
    const c10::AutoGradMode no_grad(false);
    result = first_result(before);
  } else {
    compute(operands);
    if (!operands.empty() && operands.front().isTensor()) result = operands.front().toTensor();
  }
  if (result.defined() && result.scalar_type() == at::kFloat && result.numel() > 0) {
    std::shared_ptr<at::Tensor> gradient;
    if (result.requires_grad() && !result.is_leaf()) {
      gradient = std::make_shared<at::Tensor>();
      result.register_hook([gradient](const at::Tensor& given) {
        if (given.defined()) *gradient = given.clone();
      });
    }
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
