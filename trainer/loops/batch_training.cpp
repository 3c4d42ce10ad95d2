#include <fmt/format.h>
#include <fulmen/trainer/loops/batch_training.h>

#include <cmath>

namespace fulmen {

void ManualOptimization::manual_backward(const at::Tensor& loss, std::optional<size_t> optimizer,
                                         const BackwardOptions& options) {
  training_->from_manual_step([&] {
    training_->last_loss_ = loss;
    training_->run_.backward(loss, [&] {
      training_->stepper_.manual_backward(loss, optimizer, training_->manual_share_, options);
    });
  });
}

StepOutcome ManualOptimization::step(size_t optimizer) {
  StepOutcome outcome;
  training_->from_manual_step([&] {
    outcome = training_->stepper_.manual_step(optimizer, training_->stage_five_);
    if (!outcome.applied()) training_->run_.write_skip(outcome, training_->run_.global_step());
    training_->after_step(outcome);
    if (!outcome.applied()) training_->stepper_.zero_grad(optimizer);
  });
  return outcome;
}

void ManualOptimization::zero_grad(size_t optimizer) {
  training_->from_manual_step([&] {
    training_->run_.call("on_before_zero_grad", &Hooks::on_before_zero_grad);
    training_->stepper_.zero_grad(optimizer);
  });
}

namespace detail {

BatchTraining::BatchTraining(Run& run, const FitPlan& plan, Optimization& optimization)
    : run_(run),
      plan_(plan),
      optimization_(optimization),
      stepper_(run.stepper()),
      manual_(dynamic_cast<ManualModule*>(&run.module())),
      rates_(optimization.size()) {
  if (manual_ != nullptr &&
      std::ranges::any_of(plan.accumulation, [](const auto& entry) { return entry.second != 1; })) {
    throw OptionError("trainer.accumulate_grad_batches",
                      "must be 1 under manual optimization, in every epoch. To accumulate, step "
                      "only in every nth manual_step.");
  }
}

void BatchTraining::begin() {
  stage_five_ = run_.set_up_stage_five();
  // Under a scale, that would end the run.
  hooks_may_alter_gradients_ = run_.is_heard(&Hooks::on_after_backward) &&
                               !GradScaler(stepper_.settings().scaler).is_active();
}

void BatchTraining::from_manual_step(const std::function<void()>& call) {
  run_.check_order();
  const AutocastGuard hooks_run_without_autocast(run_.device().type(), std::nullopt);
  call();
}

std::pair<int64_t, int64_t> BatchTraining::window_of(int64_t index) const {
  const int64_t size = plan_.window_size(run_.current_epoch());
  const int64_t start = index - index % size;
  return {start, start + std::min(size, plan_.train_batches - start)};
}

double BatchTraining::share_of(int64_t index) const {
  const auto [start, end] = window_of(index);
  return static_cast<double>(LoaderAccess::own_samples_in(plan_.train, index)) /
         static_cast<double>(LoaderAccess::samples_in(plan_.train, start, end));
}

void BatchTraining::note_rates() {
  for (size_t optimizer = 0; optimizer < rates_.size(); ++optimizer)
    rates_[optimizer] = run_.group_settings(optimizer).front().lr;
}

Loss BatchTraining::run_batch(const Batch& batch, int64_t index) {
  stepper_.before_forward();
  if (manual_ == nullptr) {
    const bool has_samples = share_of(index) > 0;
    if (has_samples && stepper_.slot(0).may_use_closure) window_batches_.emplace_back(index, batch);
    Loss loss = has_samples
                    ? forward_and_backward(batch, index, index + 1 == window_of(index).second)
                    : Loss();
    open_window();
    run_.backlog().settle_behind();
    return loss;
  }
  note_rates();
  manual_share_ = share_of(index);
  run_.watch(*manual_, "manual_step", [&] {
    const ForwardScope scope = run_.forward_scope();
    ManualOptimization optimization(*this);
    manual_->manual_step(batch, index, optimization);
  });
  return std::exchange(last_loss_, {});
}

void BatchTraining::open_window() {
  if (stepper_.window_is_open()) return;
  run_.call("on_before_zero_grad", &Hooks::on_before_zero_grad);
  stepper_.open_window();
}

Loss BatchTraining::forward_and_backward(const Batch& batch, int64_t index, bool closes_window) {
  Loss loss;
  run_.watch(run_.module(), "training_step", [&] {
    const ForwardScope scope = run_.forward_scope();
    loss = run_.module().training_step(batch, index);
  });
  open_window();
  if (loss.is_passed_over()) return loss;
  // A batch that is replayed may be from a job of another size, and have no share in this one.
  const double share = share_of(index);
  const Stepper::Part part{share > 0 ? share : 1, closes_window && !hooks_may_alter_gradients_};
  run_.backward(loss, [&] { stepper_.backward(loss.value, loss.weight, part); });
  return loss;
}

bool BatchTraining::finish_batch(int64_t index) {
  if (index + 1 != window_of(index).second) return false;
  if (manual_ != nullptr) {
    if (!stepper_.end_window()) return false;
  } else {
    note_rates();
    run_.refuse_stray_step();
    stepper_.step(stage_five_, [this] {
      for (const auto& [number, batch] : window_batches_)
        forward_and_backward(batch, number, /*closes_window=*/false);
    });
    window_batches_.clear();
  }
  run_.backlog().add([this, step = run_.status().global_step++,
                      batches = run_.status().metrics.batches()] { take_outcomes(step, batches); });
  if (!stepper_.step_is_queued() || run_.is_heard(&Hooks::on_after_optimizer_step))
    run_.backlog().settle();
  return true;
}

void BatchTraining::take_outcomes(int64_t step, int64_t batches) {
  const std::vector<StepOutcome> outcomes = stepper_.take_outcomes();
  columns_ = columns_of(outcomes);
  for (const auto& [name, value] : columns_) run_.status().metrics.set(name, value, batches);
  if (manual_ != nullptr) return;
  for (const StepOutcome& outcome : outcomes) {
    if (!outcome.applied()) run_.write_skip(outcome, step);
    after_step(outcome);
  }
}

void BatchTraining::after_step(const StepOutcome& outcome) {
  run_.call("on_after_optimizer_step", &Hooks::on_after_optimizer_step, outcome);
  if (outcome.applied()) optimization_.advance_step(outcome.optimizer_index);
}

Metrics BatchTraining::columns_of(const std::vector<StepOutcome>& outcomes) const {
  Metrics columns = {{"lr", rates_.front()}, {"loss_scale", outcomes.front().loss_scale}};
  for (const StepOutcome& outcome : outcomes) {
    const double skipped = outcome.applied() ? 0 : 1;
    columns["grad_norm"] = std::hypot(columns["grad_norm"], outcome.grad_norm);
    columns["step_skipped"] = std::max(columns["step_skipped"], skipped);
    if (rates_.size() == 1) continue;
    columns[fmt::format("lr/{}", outcome.optimizer_index)] = rates_[outcome.optimizer_index];
    columns[fmt::format("grad_norm/{}", outcome.optimizer_index)] = outcome.grad_norm;
    columns[fmt::format("step_skipped/{}", outcome.optimizer_index)] = skipped;
  }
  return columns;
}

State BatchTraining::state_dict() const {
  State state;
  for (size_t position = 0; position < window_batches_.size(); ++position) {
    const auto& [index, batch] = window_batches_[position];
    state.set_integer(fmt::format("{}.index", position), index);
    for (const auto& [name, tensor] : batch)
      state.set_tensor(fmt::format("{}.batch.{}", position, name), tensor);
  }
  return state;
}

void BatchTraining::load_state_dict(const State& state) {
  for (State saved = state.part("0"); !saved.empty();
       saved = state.part(std::to_string(window_batches_.size()))) {
    Batch& batch = window_batches_.emplace_back(saved.integer("index"), Batch()).second;
    const State tensors = saved.part("batch");
    for (const auto& [name, tensor] : tensors.tensors()) batch.set(name, tensor.to(run_.device()));
  }
}

}  // namespace detail
}  // namespace fulmen
