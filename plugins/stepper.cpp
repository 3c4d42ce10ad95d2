#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/stepper.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/kernels.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fulmen::detail {

using Kind = StepOutcome::Kind;

Stepper::Stepper(const ScalerSettings& scaler, int64_t max_consecutive_skips)
    : scaler_(scaler), max_consecutive_skips_(max_consecutive_skips) {}

void Stepper::attach(const torch::nn::Module* model, torch::optim::Optimizer& optimizer) {
  if (optimizer_ != nullptr) {
    throw Error("this precision plugin already serves another loop. Give each loop its own.");
  }
  if (class_name(typeid(optimizer)) == "LBFGS") {
    throw Error(
        "LBFGS evaluates the loss again inside its step, which is not supported. "
        "Choose an optimizer that needs no closure.");
  }
  parameters_ = trained_parameters(model, optimizer);
  model_ = model;
  optimizer_ = &optimizer;
  scaler_ = GradScaler(scaler_.settings());
  applied_steps_ = skipped_steps_ = consecutive_skips_ = 0;
}

void Stepper::detach() {
  model_ = nullptr;
  optimizer_ = nullptr;
  phase_ = Phase::idle;
  seal_.reset();
  parameters_.clear();
  buffers_ = {};
  buffers_taken_ = false;
}

void Stepper::require(std::string_view call, std::initializer_list<Phase> allowed) const {
  if (std::ranges::find(allowed, phase_) != allowed.end()) return;
  std::string_view expected = "step(): the gradients are unscaled, so no more can be added";
  if (phase_ == Phase::idle) expected = "backward(): there are no new gradients";
  if (phase_ == Phase::in_hook) expected = "the hook to return: the step follows by itself";
  throw Error(fmt::format("{} was called out of order. Expected {}.", call, expected));
}

void Stepper::before_forward() {
  if (model_ != nullptr && !buffers_taken_) buffers_.take(buffers_of(*model_));
  buffers_taken_ = true;
}

void Stepper::open_window() {
  if (window_is_open()) return;
  if (!trains_exactly(*optimizer_, parameters_))
    parameters_ = trained_parameters(model_, *optimizer_);
  for (const NamedParameter& parameter : parameters_) parameter.tensor.mutable_grad().reset();
  window_ = {};
  phase_ = Phase::accumulating;
}

void Stepper::backward(const at::Tensor& loss, double weight, double share) {
  require("backward()", {Phase::idle, Phase::accumulating});
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(
        fmt::format("a loss has the weight {}. Give it one that is finite and 0 or more.", weight));
  }
  const bool passed_over = !loss.defined() || weight == 0;
  if (!passed_over && loss.numel() != 1) {
    throw Error(
        fmt::format("the loss holds {} values. Reduce it to one, as with mean().", loss.numel()));
  }
  if (!passed_over && !loss.requires_grad()) {
    throw Error(
        "the loss depends on no parameter. Check that it is not detached, that it is not "
        "computed under NoGradGuard, and that some parameter is not frozen.");
  }
  open_window();
  if (passed_over) return;

  const AutocastGuard no_autocast(loss.device().type(), std::nullopt);
  const c10::AutoGradMode with_grad(true);
  const double factor = window_.add(weight, share, scaler_.scale(), parameters_);
  // A 16-bit loss could not hold its own scaled value.
  const at::Tensor wide = loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat));
  (factor == 1 ? loss : wide.mul(factor)).backward();
  seal(Seal::Depth::sampled);
}

bool Stepper::holds_scaled_gradients() const {
  return phase_ == Phase::accumulating && window_.has_gradients() && scaler_.is_active();
}

void Stepper::seal(Seal::Depth depth) {
  if (holds_scaled_gradients()) seal_.emplace(parameters_, depth);
}

const std::string* Stepper::altered_gradient() const {
  return seal_ ? seal_->first_altered() : nullptr;
}

void Stepper::unscale() {
  phase_ = Phase::unscaled;
  seal_.reset();
  outcome_ = {.loss_scale = scaler_.scale()};
  if (!window_.has_gradients()) {
    outcome_.kind = Kind::vetoed;
    outcome_.reason = "every batch in the window was passed over";
    return;
  }
  const std::vector<Gradient> gradients = gradients_of(parameters_);
  const std::vector<double> norms =
      scale_and_measure(values_of(gradients), window_.unscale_factor(scaler_.scale()));
  outcome_.grad_norm = combined_norm(norms);
  const auto bad = std::ranges::find_if(norms, [](double norm) { return !std::isfinite(norm); });
  if (bad != norms.end()) {
    outcome_.kind = Kind::non_finite;
    outcome_.reason =
        fmt::format("the gradient of '{}' is not finite", gradients[bad - norms.begin()].name);
  }
}

void Stepper::with_gradients(std::string_view call, const Hook& hook) {
  require(call, {Phase::accumulating, Phase::unscaled});
  if (phase_ == Phase::accumulating) unscale();
  if (!hook || !outcome_.applied()) return;

  const AutocastGuard no_autocast(parameters_.front().tensor.device().type(), std::nullopt);
  phase_ = Phase::in_hook;
  const auto leave_hook = c10::make_scope_exit([this] { phase_ = Phase::unscaled; });
  Gradients gradients(parameters_);
  hook(gradients);
  if (gradients.veto_) {
    outcome_.kind = Kind::vetoed;
    outcome_.reason = *gradients.veto_;
  }
}

StepOutcome Stepper::step(const Hook& before_step) {
  with_gradients("step()", before_step);
  // Closed first, so that an optimizer that throws halfway is not stepped again.
  phase_ = Phase::idle;
  if (outcome_.applied()) {
    const AutocastGuard no_autocast(parameters_.front().tensor.device().type(), std::nullopt);
    optimizer_->step();
  }
  buffers_.repair();
  buffers_taken_ = false;
  if (window_.has_gradients()) scaler_.update(outcome_.kind == Kind::non_finite);
  record_outcome();
  return outcome_;
}

void Stepper::record_outcome() {
  if (outcome_.applied()) {
    ++applied_steps_;
    consecutive_skips_ = 0;
    return;
  }
  ++skipped_steps_;
  ++consecutive_skips_;
  // Ever more rarely: a dynamic scale overflows now and then by design.
  if (!std::has_single_bit(static_cast<uint64_t>(skipped_steps_))) return;
  const std::string scale_change =
      scaler_.scale() < outcome_.loss_scale
          ? fmt::format(" The loss scale drops to {:g}.", scaler_.scale())
          : "";
  warn(fmt::format("step {} was skipped ({} so far): {}.{}", applied_steps_ + skipped_steps_ - 1,
                   skipped_steps_, outcome_.reason, scale_change));
}

void Stepper::check_progress() const {
  if (consecutive_skips_ < max_consecutive_skips_) return;
  std::string advice =
      "Look for NaN or infinity in the data and the loss, or lower the learning rate.";
  if (outcome_.kind == Kind::vetoed) {
    advice = "If that is intended, raise amp.max_consecutive_skips.";
  } else if (scaler_.is_active() && outcome_.loss_scale > 1) {
    advice = fmt::format("The loss scale was still {:g}, which may be too high: lower amp.{}.",
                         outcome_.loss_scale,
                         scaler_.settings().dynamic ? "init_scale or amp.min_scale" : "loss_scale");
  } else if (scaler_.is_active()) {
    advice = fmt::format(
        "The loss scale is down to {:g}, so scaling is not the cause. {} If "
        "activations outgrow float16, use bf16-mixed.",
        outcome_.loss_scale, advice);
  }
  throw Error(fmt::format("{} steps in a row were skipped: {}. {}", consecutive_skips_,
                          outcome_.reason, advice));
}

State Stepper::state_dict() const {
  State state;
  state.set_integer("applied_steps", applied_steps_);
  state.set_integer("skipped_steps", skipped_steps_);
  state.set_integer("consecutive_skips", consecutive_skips_);
  state.set_part("scaler", scaler_.state_dict());
  if (phase_ == Phase::accumulating) {
    state.set_part("window", window_.save(scaler_.scale(), parameters_));
  }
  return state;
}

void Stepper::load_state_dict(const State& state) {
  applied_steps_ = state.integer("applied_steps");
  skipped_steps_ = state.integer("skipped_steps");
  consecutive_skips_ = state.integer("consecutive_skips");
  scaler_.load_state_dict(state.part("scaler"));
  phase_ = Phase::idle;
  seal_.reset();
  if (const State window = state.part("window"); !window.empty()) {
    open_window();
    window_.load(window, scaler_.scale(), parameters_);
    seal(Seal::Depth::sampled);
  }
}

}  // namespace fulmen::detail
