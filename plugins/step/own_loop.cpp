#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/plugins/step/own_loop.h>
#include <fulmen/precision/kernels.h>

#include <algorithm>

namespace fulmen::detail {

OwnLoop::OwnLoop(PrecisionPlugin& plugin, torch::nn::Module& model,
                 torch::optim::Optimizer& optimizer)
    : plugin_(plugin) {
  model_.attach(model);
  model_.set_optimizers({&optimizer}, strategy_.sharding(), {});
  model_.allow_untrained_gradients();
  release_optimizer();
}

void OwnLoop::convert_once() {
  if (!std::exchange(has_converted_, true)) precision_.convert_module();
}

ForwardScope OwnLoop::enter_forward() {
  check_order("forward()");
  convert_once();
  if (c10::GradMode::is_enabled()) {
    if (!has_run_backward_) refuse_plain_steps();
    has_run_forward_ = true;
  }
  window_.before_forward();
  precision_.use_fast_kernels(wants_fast_kernels_);
  return precision_.enter_forward(model_.parameters().front().tensor.device());
}

void OwnLoop::backward(const at::Tensor& loss, double weight, const BackwardOptions& options) {
  check_order("backward()");
  guard_.refuse_plain_backward("before backward(), the loop",
                               "Add the losses up, and pass the sum to this plugin's backward().");
  if (!has_run_forward_ && plugin_.autocast_dtype() && loss.defined() &&
      was_computed_without_autocast(loss)) {
    throw Error(
        "backward() was given a loss that was computed without autocast. Expected this plugin's "
        "forward() around the forward pass.");
  }
  has_run_backward_ = true;
  precision_.use_fast_kernels(wants_fast_kernels_);
  step_.fit_loss_scale(loss);
  window_.backward(loss, weight, {.graph = options});
}

void OwnLoop::with_true_gradients(std::string_view call,
                                  const std::function<void(Gradients&)>& use) {
  check_order(call);
  find_added_parameters();
  step_.unscale_and_clip(call, {.hook = use});
}

StepOutcome OwnLoop::step(const std::function<void(Gradients&)>& before_step) {
  check_order("step()");
  find_added_parameters();
  Step::Request request;
  if (before_step) {
    request.hook = [&](Gradients& gradients) {
      before_step(gradients);
      refuse_stray_step("the end of step()'s hook");
    };
  }
  const auto also_if_it_fails = c10::make_scope_exit([this] {
    if (!window_.has_new_gradients()) release_optimizer();
  });
  step_.step_all(request);
  has_run_forward_ = false;
  // With no gradients left, a leftover optimizer.step() in the loop does nothing.
  window_.zero_grad(0);
  StepOutcome outcome;
  step_.end([&](const Step::Outcomes& outcomes) { outcome = outcomes.front(); });
  return outcome;
}

State OwnLoop::state_dict() const {
  State state = step_.state_dict();
  // The next backward pass adds to the gradients in place.
  for (const auto& [name, tensor] : state.tensors()) state.set_tensor(name, tensor.clone());
  precision_.save_float32_layers(state);
  return state;
}

void OwnLoop::load_state_dict(const State& state) {
  convert_once();
  precision_.load_float32_layers(state);
  step_.load_state_dict(state);
  model_.update(0).step_guard.set_armed(true);
  if (!window_.has_new_gradients()) release_optimizer();
}

// The loop may add a group to its optimizer at any time.
void OwnLoop::find_added_parameters() {
  if (model_.has_scaled_gradients()) model_.refresh_parameters(precision_.scaling().scale());
}

// Between steps the loop may save or load its optimizer, which a canary would upset.
void OwnLoop::release_optimizer() const {
  const Update& update = model_.update(0);
  update.step_guard.set_armed(update.builtin != nullptr);
}

void OwnLoop::refuse_stray_step(std::string_view call) const {
  if (!guard_.saw_stray_step()) return;
  throw Error(
      fmt::format("before {}, the optimizer has stepped by itself. Expected this plugin's step() "
                  "in place of optimizer.step().",
                  call));
}

void OwnLoop::check_order(std::string_view call) {
  refuse_stray_step(call);
  const auto misuse = guard_.misused_gradient();
  if (misuse && misuse->is_update()) {
    throw Error(
        fmt::format("before {}, the loop {} while it was still multiplied by the loss scale. Use "
                    "gradients in the hook of this plugin's step(), where they are true.",
                    call, misuse->text()));
  }
  if (misuse) {
    throw Error(
        fmt::format("before {}, the gradient of '{}' was altered while it was still multiplied by "
                    "the loss scale. Clip with this plugin's clip_grad_norm() or in the hook of "
                    "its step(), and call zero_grad() only after step().",
                    call, misuse->parameter));
  }
}

// A loop that has kept its own backward and step may have cleared its gradients away by now.
void OwnLoop::refuse_plain_steps() {
  std::vector<at::Tensor> weights;
  bool had_plain_backward = false;
  for (const auto& [name, tensor] : model_.update(0).parameters) {
    if (tensor.requires_grad() && !tensor.is_sparse()) weights.push_back(tensor.detach());
    const GradientUse* use = gradient_use(tensor);
    if (use != nullptr && use->plain_number > plain_gradients_) had_plain_backward = true;
  }
  const std::vector<double> before = std::exchange(weight_norms_, scale_and_measure(weights, 1));
  plain_gradients_ = plain_gradients();
  if (!had_plain_backward || before.empty() || before == weight_norms_) return;
  throw Error(
      "since the last forward(), the loop has trained by a plain backward() and a step of its own, "
      "with no loss scale and no check for overflows. Expected this plugin's backward() and "
      "step() in their place.");
}

}  // namespace fulmen::detail
