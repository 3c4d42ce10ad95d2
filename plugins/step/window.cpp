#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/profiler.h>
#include <fulmen/plugins/step/scale_search.h>
#include <fulmen/plugins/step/window.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/graph_nodes.h>
#include <fulmen/precision/kernels.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

void check_loss(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1) {
    throw Error(fmt::format("the loss holds {} values. Reduce it to one, as with mean().",
                            loss.defined() ? loss.numel() : 0));
  }
  if (!loss.requires_grad()) {
    throw Error(
        "the loss depends on no parameter. Check that it is not detached, that it is not computed "
        "under NoGradGuard, and that some parameter is not frozen.");
  }
}

}  // namespace

bool Window::has_new_gradients() const {
  return is_open_ && model_.update(0).phase != Update::Phase::empty;
}

void Window::open() {
  if (has_new_gradients()) return;
  guard_.stop_watching();
  model_.refresh_parameters(precision_.scaling().scale());
  drop_gradients(model_.parameters());
  for (const auto& update : model_.updates()) {
    update->phase = Update::Phase::scaled;
    update->step_guard.set_armed(true);
  }
  accumulator_ = {};
  is_open_ = true;
}

void Window::backward(const at::Tensor& loss, double weight, const Part& part) {
  guard_.refuse_inside_step("backward()");
  if (model_.update(0).phase == Update::Phase::unscaled)
    out_of_order("backward()", "step(): the gradients are unscaled, so no more can be added");
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(
        fmt::format("a loss has the weight {}. Give it one that is finite and 0 or more.", weight));
  }
  const bool passed_over = !loss.defined() || weight == 0;
  if (!passed_over) check_loss(loss);
  open();
  const bool feeds_others =
      part.is_shared &&
      strategy_.agree_on_estimate(accumulator_, passed_over ? 0 : weight, part.share);
  if (passed_over && !(feeds_others && loss.defined() && loss.requires_grad())) {
    if (feeds_others) watch_gradients(/*for_hook=*/false);
    return;
  }

  if (!passed_over && std::ranges::any_of(model_.updates(), &Update::may_use_closure))
    accumulator_.add_loss(loss.item<double>(), weight);
  // Gradients that left early would overtake a shared pass's messages on some ranks only.
  run_pass(
      loss, [&] { return accumulator_.add(weight, part.share, model_.parameters()); }, {},
      part.graph, /*may_be_sent=*/part.may_be_sent && !part.is_shared);
  watch_gradients(/*for_hook=*/false);
}

void Window::add_gradients(const at::Tensor& loss, std::optional<size_t> only_for, double share,
                           const BackwardOptions& options) {
  guard_.refuse_inside_step("manual_backward()");
  check_loss(loss);
  std::vector<at::Tensor> targets;
  if (only_for) {
    targets = tensors_of(model_.update(*only_for).parameters);
    std::erase_if(targets, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  }
  for (const auto& update : model_.updates()) {
    if (update->index == only_for.value_or(update->index)) update->phase = Update::Phase::scaled;
  }
  is_open_ = true;
  accumulator_ = {};
  if (std::ranges::any_of(model_.updates(), &Update::may_use_closure))
    accumulator_.add_loss(loss.item<double>(), 1);
  // No targets would mean all of them, so an optimizer that is frozen whole gets no pass.
  if (only_for && targets.empty()) return;

  run_pass(
      loss, [&] { return accumulator_.add(1, 1, model_.parameters()) * share; }, targets, options,
      /*may_be_sent=*/false);
  watch_gradients(/*for_hook=*/false);
}

bool Window::retries(c10::Device device) const {
  return device.is_cpu() && !strategy_.group().is_job() && precision_.settings().scaler.dynamic &&
         !precision_.watch().float32_layers().empty();
}

void Window::run_pass(const at::Tensor& loss, c10::function_ref<double()> add_to_window,
                      const std::vector<at::Tensor>& only_for, const BackwardOptions& options,
                      bool may_be_sent) {
  double factor = 1;
  {
    // Ahead of the strategy, whose own hooks are to see the scaled gradients.
    const BackwardGuard users_code = guard_backward(loss);
    factor = add_to_window();
    precision_.diagnosis().follow(loss);
    if (!retries(loss.device())) {
      const auto pass = [&] { run_backward(loss, factor, only_for, options); };
      return may_be_sent ? strategy_.overlap(accumulator_, is_scaled(), std::cref(pass)) : pass();
    }
    const GradientsBefore before(loss);
    run_backward(loss, factor, only_for,
                 {.retain_graph = true, .create_graph = options.create_graph});
    if (!before.have_overflowed()) {
      // A pass for some parameters only leaves the rest of the graph as it is.
      if (only_for.empty() && !options.retain_graph.value_or(options.create_graph))
        for_each_node(loss, [](torch::autograd::Node& node) { node.release_variables(); });
      return;
    }
    before.restore();
  }
  search_loss_scale(loss, factor, *this, precision_.scaling(), strategy_.group());
  const BackwardGuard users_code = guard_backward(loss);
  run_backward(loss, factor, only_for, options);
}

BackwardGuard Window::guard_backward(const at::Tensor& loss) {
  guard_.stop_watching();
  model_.gradients_to_float32();
  if (std::exchange(follows_overflow_, false)) drop_overflows_of_other_leaves(loss);
  return {loss,
          precision_.scaling(),
          model_.parameters(),
          guard_.device_checks(),
          {backward_passes_++, strategy_.has_hooks()}};
}

ForwardScope Window::enter_backward(c10::Device device) const {
  ForwardScope scope(device);
  scope.enter<AutocastGuard>(device.type(), std::nullopt);
  scope.enter<Assignment<bool>>(uses_fast_kernels(), precision_.has_fast_kernels());
  scope.enter<c10::AutoGradMode>(true);
  intercept(scope, nullptr);
  return scope;
}

bool Window::would_overflow(const at::Tensor& loss, double factor) {
  std::vector<at::Tensor> targets = tensors_of(model_.parameters());
  std::erase_if(targets, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  if (targets.empty()) return false;
  const ForwardScope scope = enter_backward(loss.device());
  const BackwardGuard users_code = guard_backward(loss);
  std::vector<at::Tensor> gradients;
  guard_.run_backward([&] {
    gradients = torch::autograd::grad({precision_.scaling().scaled(loss, factor)}, targets, {},
                                      /*retain_graph=*/true, /*create_graph=*/false,
                                      /*allow_unused=*/true);
  });
  return !std::ranges::all_of(gradients, is_finite);
}

void Window::run_backward(const at::Tensor& loss, double factor,
                          const std::vector<at::Tensor>& only_for, const BackwardOptions& options) {
  const Span span("backward");
  const ForwardScope scope = enter_backward(loss.device());
  guard_.run_backward([&] {
    precision_.scaling()
        .scaled(loss, factor)
        .backward({}, options.retain_graph, options.create_graph,
                  only_for.empty() ? std::nullopt : std::optional<at::TensorList>(only_for));
  });
  model_.unshare_gradients();
  model_.warn_of_untrained_gradients();
}

void Window::watch_gradients(bool for_hook) {
  using enum ScaledGradientGuard::Depth;
  // A hook that divides a float16 gradient by the scale would round small values to 0.
  if (for_hook) model_.gradients_to_float32();
  guard_.watch_gradients(precision_.scaling(), for_hook ? full : sampled);
}

void Window::zero_grad(size_t optimizer) {
  guard_.refuse_inside_step("zero_grad()");
  model_.update(optimizer).drop_gradients();
  watch_gradients(/*for_hook=*/false);
}

void Window::rescale(double factor) {
  model_.gradients_to_float32();
  scale_all(gradient_values(model_.parameters()), factor);
  watch_gradients(/*for_hook=*/false);
}

State Window::state_dict() const {
  State state;
  state.set_integer("window_open", is_open_ ? 1 : 0);
  if (model_.has_scaled_gradients())
    state.set_part("window", accumulator_.save(precision_.scaling().scale(), model_.parameters()));
  state.set_part("buffers_before_window", model_.saved_buffers());
  return state;
}

void Window::load_state_dict(const State& state) {
  is_open_ = state.integer("window_open") != 0;
  if (const State window = state.part("window"); !window.empty()) {
    drop_gradients(model_.untrained());
    {
      const Float32View view(model_.masters(), tensors_of(model_.parameters()));
      accumulator_.load(window, precision_.scaling().scale(), model_.parameters());
    }
    watch_gradients(/*for_hook=*/false);
  }
  model_.load_saved_buffers(state.part("buffers_before_window"));
}

}  // namespace fulmen::detail
