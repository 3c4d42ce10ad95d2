#include <fmt/format.h>
#include <fulmen/trainer/loops/automatic_training.h>

namespace fulmen::detail {

AutomaticTraining::AutomaticTraining(ModuleRunner& runner, Window& window, Step& step,
                                     OrderGuard& guard, StepHooks& hooks, Step::Request request,
                                     bool may_replay)
    : runner_(runner),
      window_(window),
      step_(step),
      guard_(guard),
      hooks_(hooks),
      request_(std::move(request)),
      may_replay_(may_replay) {
  request_.keeps_gradients = true;
  request_.replay = [this] {
    for (const Part& part : kept_) forward_and_backward(part, /*ends_window=*/false);
  };
}

Loss AutomaticTraining::run_batch(const BatchItem& item, const Place& place) {
  window_.before_forward();
  Loss loss;
  if (const std::optional<Batch> batch = runner_.training_batch(item)) {
    const Part part{item.index, *batch, item.has_samples ? place.share : 0};
    if (may_replay_) kept_.push_back(part);
    loss = forward_and_backward(part, place.ends_window);
  } else {
    step_.fit_loss_scale({});
  }
  open_window();
  step_.catch_up();
  return loss;
}

Loss AutomaticTraining::forward_and_backward(const Part& part, bool ends_window) {
  // What is left between two windows is dropped, as an analysis in a hook would want.
  if (!window_.is_open()) guard_.allow_plain_backward();
  refuse_plain_backward("code that ran between two batches of one step");
  // The sooner the last gradients go, the lower the peak of memory.
  if (!runner_.module().reads_last_gradients() && !hooks_.has_zero_grad_hook()) open_window();

  const auto synchronized = runner_.sync_batch_norm(part.share > 0);
  Loss loss;
  runner_.forward("training_step", [&] {
    loss = runner_.module().training_step(part.batch, part.index);
    // A stray step is the worse of the two.
    guard_.refuse_stray_step();
    refuse_plain_backward();
  });
  open_window();
  step_.fit_loss_scale(loss.value);

  if (part.share == 0) loss.weight = 0;
  const Window::Part place{.share = part.share,
                           .may_be_sent = ends_window && !hooks_.may_alter_gradients(),
                           .is_shared = synchronized.has_value()};
  if (loss.is_passed_over()) {
    if (place.is_shared) window_.backward(loss.value, loss.weight, place);
    return part.share > 0 ? loss : Loss();
  }
  hooks_.around_backward(loss, [&] {
    refuse_plain_backward("on_before_backward");
    window_.backward(loss.value, loss.weight, place);
  });
  return loss;
}

bool AutomaticTraining::step() {
  hooks_.note_rates();
  guard_.refuse_stray_step();
  step_.step_all(request_);
  kept_.clear();
  return true;
}

void AutomaticTraining::end_step(int64_t number) {
  step_.end([this, number](const Step::Outcomes& outcomes) {
    hooks_.at_end_of_step(outcomes);
    for (const StepOutcome& outcome : outcomes) hooks_.after_step(outcome, number);
  });
}

void AutomaticTraining::open_window() {
  if (window_.is_open()) return;
  hooks_.before_zero_grad();
  window_.open();
}

void AutomaticTraining::refuse_plain_backward(std::string_view suspect) {
  guard_.refuse_plain_backward(suspect, "Add that loss to the one that training_step returns.");
}

State AutomaticTraining::state_dict() const {
  State state;
  for (size_t position = 0; position < kept_.size(); ++position) {
    const auto& [index, batch, share] = kept_[position];
    state.set_integer(fmt::format("{}.index", position), index);
    state.set_number(fmt::format("{}.share", position), share);
    for (const auto& [name, tensor] : batch)
      state.set_tensor(fmt::format("{}.batch.{}", position, name), tensor);
  }
  return state;
}

void AutomaticTraining::load_state_dict(const State& state) {
  for (State saved = state.part("0"); !saved.empty();
       saved = state.part(std::to_string(kept_.size()))) {
    Part& part = kept_.emplace_back(Part{saved.integer("index"), {}, saved.number("share")});
    const State tensors = saved.part("batch");
    for (const auto& [name, tensor] : tensors.tensors())
      part.batch.set(name, tensor.to(runner_.device()));
  }
}

}  // namespace fulmen::detail
