#include <ATen/ops/cat.h>
#include <fmt/format.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/formats/tensor_encoding.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/trainer/loops/batch_training.h>

#include <cmath>

namespace fulmen {

void ManualOptimization::manual_backward(const at::Tensor& loss, std::optional<size_t> optimizer,
                                         const BackwardOptions& options) {
  training_->from_manual_step([&] {
    training_->refuse_plain_backward();
    training_->last_loss_ = loss;
    training_->backward(loss, [&] {
      training_->step_.manual_backward(loss, optimizer, training_->share_, options);
    });
  });
}

StepOutcome ManualOptimization::step(size_t optimizer) {
  StepOutcome outcome;
  training_->from_manual_step([&] {
    training_->refuse_plain_backward();
    training_->run_.backlog.flush();
    outcome = training_->step_.manual_step(optimizer, training_->before_step_);
    training_->after_step(outcome, training_->run_.progress.global_step);
    if (!outcome.applied()) training_->step_.zero_grad(optimizer);
  });
  return outcome;
}

void ManualOptimization::zero_grad(size_t optimizer) {
  training_->from_manual_step([&] {
    training_->run_.hooks.call(detail::kBeforeZeroGrad);
    training_->step_.zero_grad(optimizer);
  });
}

namespace detail {
namespace {

bool is_spoiled(const at::Tensor& now, const at::Tensor& before) {
  return now.is_floating_point() && now.layout() == at::kStrided && now.sizes() == before.sizes() &&
         now.isfinite().lt(before.isfinite()).any().item<bool>();
}

}  // namespace

BatchTraining::BatchTraining(Run& run, const FitPlan& plan, Optimization& optimization)
    : run_(run),
      plan_(plan),
      optimization_(optimization),
      step_(run.step),
      manual_(dynamic_cast<ManualModule*>(&run.module)),
      rates_(optimization.size()) {
  if (manual_ != nullptr &&
      std::ranges::any_of(plan.accumulation, [](const auto& entry) { return entry.second != 1; })) {
    throw OptionError("trainer.accumulate_grad_batches",
                      "must be 1 under manual optimization, in every epoch. To accumulate, step "
                      "only in every nth manual_step.");
  }
}

void BatchTraining::set_up_clipping() {
  const bool by_value = run_.options.gradient_clip_algorithm == "value";
  const bool module_clips =
      has_own_clipping(run_.module) || (!by_value && run_.options.gradient_clip_norm_type != 2);
  for (size_t optimizer = 0; !module_clips && optimizer < optimization_.size(); ++optimizer) {
    const double threshold = run_.context.gradient_clip_val(optimizer);
    if (!(threshold >= 0))
      throw Error(fmt::format("optimizer {} has the gradient_clip_val {}. Make it 0 or more.",
                              optimizer, threshold));
    step_.update(optimizer).clip_options = {threshold, by_value};
  }
  const auto all_run_ahead = [this](const auto& hook) {
    return std::ranges::all_of(run_.hooks.listeners(hook),
                               [](const auto& listener) { return listener.hooks->runs_ahead(); });
  };
  step_.runs_ahead =
      !run_.group.any("the hooks that wait",
                      !all_run_ahead(kBeforeOptimizerStep) || !all_run_ahead(kAfterOptimizerStep) ||
                          (has_own_clipping(run_.module) && !run_.module.runs_ahead()));
  if (!run_.group.any("the hooks of the step",
                      module_clips || run_.hooks.is_heard(kBeforeOptimizerStep)))
    return;
  before_step_ = [this, module_clips](Gradients& gradients) {
    // An optimizer with a closure comes here again within one step.
    if (!step_.is_queued()) run_.backlog.flush();
    run_.hooks.call(kBeforeOptimizerStep, gradients);
    if (!module_clips || gradients.step_is_skipped()) return;
    run_.hooks.invoke(run_.module, "configure_gradient_clipping",
                      [&] { run_.module.configure_gradient_clipping(run_.context, gradients); });
  };
}

void BatchTraining::from_manual_step(const std::function<void()>& call) {
  step_.guard.refuse_stray_step();
  step_.guard.refuse_altered_gradient();
  const AutocastGuard hooks_run_without_autocast(run_.device.type(), std::nullopt);
  call();
}

void BatchTraining::refuse_plain_backward(std::string_view suspect) {
  if (manual_ == nullptr) {
    step_.guard.refuse_plain_backward(suspect,
                                      "Add that loss to the one that training_step returns.");
  } else if (step_.scaling().is_active() || run_.group.is_job()) {
    step_.guard.refuse_plain_backward(suspect, "Pass that loss to manual_backward.");
  }
}

bool BatchTraining::ends_window(const BatchItem& item) const {
  return item.is_last || (item.index + 1) % plan_.window_size(run_.progress.epoch) == 0;
}

std::optional<Batch> BatchTraining::batch_to_run(const BatchItem& item) const {
  if (item.has_samples) return item.batch;
  if (!run_.sync_batch_norm) return manual_ != nullptr ? std::optional(item.batch) : std::nullopt;
  if (item.batch.size() > 1) return item.batch;
  // LibTorch's layers refuse a batch of one.
  return run_.prepared(
      transformed(on_host(item.batch), [](const auto& /*name*/, const at::Tensor& rows) {
        return rows.defined() && rows.dim() > 0 ? at::cat({rows, rows}) : rows;
      }));
}

std::optional<Assignment<std::optional<bool>>> BatchTraining::syncing(bool has_samples) const {
  if (!run_.sync_batch_norm) return std::nullopt;
  return std::make_optional<Assignment<std::optional<bool>>>(run_.sync_batch_norm->has_samples,
                                                             has_samples);
}

void BatchTraining::note_rates() {
  for (size_t optimizer = 0; optimizer < rates_.size(); ++optimizer)
    rates_[optimizer] = run_.context.group_settings(optimizer).front().lr;
}

Loss BatchTraining::run_batch(const BatchItem& item) {
  const int64_t size = plan_.window_size(run_.progress.epoch);
  const int64_t start = item.index - item.index % size;
  share_ = plan_.train->share(start,
                              start + std::min(size, std::numeric_limits<int64_t>::max() - start));
  step_.model.save_buffers();
  const std::optional<Batch> batch = batch_to_run(item);
  if (manual_ != nullptr) {
    // Its steps wait for a GPU in any case.
    run_.backlog.flush();
    note_rates();
    const auto synchronized = syncing(item.has_samples);
    ManualOptimization optimization(*this);
    run_.forward("manual_step",
                 [&] { manual_->manual_step(batch.value(), item.index, optimization); });
    return std::exchange(last_loss_, {});
  }
  Loss loss;
  if (batch) {
    const Replayed part{item.index, *batch, item.has_samples ? share_ : 0};
    if (step_.update(0).may_use_closure) window_batches_.push_back(part);
    loss = forward_and_backward(part, ends_window(item));
  }
  open_window();
  run_.backlog.flush_behind(run_.backlog.added());
  return loss;
}

void BatchTraining::open_window() {
  if (step_.window_is_open()) return;
  run_.hooks.call(kBeforeZeroGrad);
  step_.open_window();
}

Loss BatchTraining::forward_and_backward(const Replayed& part, bool ends_window) {
  // What is left between two windows is dropped, as an analysis in a hook would want.
  if (!step_.window_is_open()) step_.guard.allow_plain_backward();
  refuse_plain_backward("code that ran between two batches of one step");
  if (!run_.module.reads_last_gradients() && !run_.hooks.is_heard(kBeforeZeroGrad)) open_window();
  const auto synchronized = syncing(part.share > 0);
  Loss loss;
  run_.forward("training_step", [&] {
    loss = run_.module.training_step(part.batch, part.index);
    // A stray step is the worse of the two.
    step_.guard.refuse_stray_step();
    refuse_plain_backward();
  });
  open_window();
  if (part.share == 0) loss.weight = 0;
  if (loss.is_passed_over() && !synchronized) return loss;
  // Under a loss scale, that would end the run.
  const bool hooks_may_alter_gradients =
      run_.hooks.is_heard(kAfterBackward) && !step_.scaling().is_active();
  const auto pass = [&] {
    step_.backward(loss.value, loss.weight,
                   {.share = part.share,
                    .may_be_sent = ends_window && !hooks_may_alter_gradients,
                    .is_shared = synchronized.has_value()});
  };
  if (loss.is_passed_over()) {
    step_.guard.refusing_steps(Step::kBackwardHook, pass);
    return part.share > 0 ? loss : Loss();
  }
  backward(loss, pass);
  return loss;
}

void BatchTraining::backward(const Loss& loss, const std::function<void()>& pass) {
  run_.hooks.call(kBeforeBackward, loss);
  refuse_plain_backward("on_before_backward");
  step_.guard.refusing_steps(Step::kBackwardHook, pass);
  if (!run_.hooks.is_heard(kAfterBackward)) return;
  step_.watch_gradients(/*for_hook=*/true);
  run_.hooks.call(kAfterBackward);
  // That hook may change gradients as it likes, where they are not scaled.
  step_.guard.allow_plain_backward();
  step_.watch_gradients(/*for_hook=*/false);
}

bool BatchTraining::step_if_due(const BatchItem& item) {
  if (!ends_window(item)) return false;
  if (manual_ != nullptr) return step_.end_window();
  note_rates();
  step_.guard.refuse_stray_step();
  step_.step(before_step_, [this] {
    for (const Replayed& part : window_batches_) forward_and_backward(part, /*ends_window=*/false);
  });
  window_batches_.clear();
  return true;
}

void BatchTraining::report_step() {
  run_.backlog.add(
      [this, step = run_.progress.global_step - 1, batches = run_.log.store.batches()] {
        const std::vector<StepOutcome> outcomes = step_.take_outcomes();
        columns_ = columns_of(outcomes);
        for (const auto& [name, value] : columns_) run_.log.store.set(name, value, batches);
        if (manual_ != nullptr) return;
        for (const StepOutcome& outcome : outcomes) after_step(outcome, step);
      });
  if (!step_.is_queued()) run_.backlog.flush();
}

void BatchTraining::after_step(const StepOutcome& outcome, int64_t step) {
  if (!outcome.applied() && run_.options.logger && run_.group.rank() == 0)
    run_.trainer.output.write_skip(outcome, step);
  run_.hooks.call(kAfterOptimizerStep, outcome);
  if (outcome.applied()) optimization_.advance_step(outcome.optimizer_index);
}

void BatchTraining::log_window(bool is_due) {
  run_.backlog.add([this, is_due, metrics = run_.log.loop, step = run_.progress.global_step - 1] {
    Metrics row = metrics->take_step_row();
    if (!is_due) return;
    for (const auto& [name, value] : columns_) row[name] = value;
    run_.log.write_row(std::move(row), step);
  });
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

bool BatchTraining::forward_epoch() {
  const std::unique_ptr<BatchReader> reader = plan_.train->clone();
  if (manual_ != nullptr || !reader) return false;
  const Assignment no_logs(run_.log.takes_logs, false);
  reader->seek(run_.progress.epoch, 0, std::nullopt);
  while (const std::optional<BatchItem> item = run_.next_batch(*reader)) {
    const std::optional<Batch> batch = batch_to_run(*item);
    if (!batch) continue;
    const auto synchronized = syncing(item->has_samples);
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    for (const at::Tensor& buffer : buffers_of(run_.module)) {
      if (buffer.defined()) buffers.emplace_back(buffer, buffer.clone());
    }
    run_.forward("training_step", [&] { run_.module.training_step(*batch, item->index); });
    if (!std::ranges::any_of(buffers,
                             [](const auto& pair) { return is_spoiled(pair.first, pair.second); }))
      continue;
    // Integers too, unlike a BufferSnapshot: a batch norm weighs each batch by its count.
    for (const auto& [buffer, before] : buffers) copy_into(buffer, before);
  }
  return true;
}

State BatchTraining::state_dict() const {
  State state;
  for (size_t position = 0; position < window_batches_.size(); ++position) {
    const auto& [index, batch, share] = window_batches_[position];
    state.set_integer(fmt::format("{}.index", position), index);
    state.set_number(fmt::format("{}.share", position), share);
    for (const auto& [name, tensor] : batch)
      state.set_tensor(fmt::format("{}.batch.{}", position, name), tensor);
  }
  return state;
}

void BatchTraining::load_state_dict(const State& state) {
  for (State saved = state.part("0"); !saved.empty();
       saved = state.part(std::to_string(window_batches_.size()))) {
    // An early checkpoint lacks the share, which only steers an estimate.
    Replayed part{saved.integer("index"),
                  {},
                  saved.contains("share")
                      ? saved.number("share")
                      : 1 / static_cast<double>(plan_.window_size(run_.progress.epoch))};
    const State tensors = saved.part("batch");
    for (const auto& [name, tensor] : tensors.tensors())
      part.batch.set(name, tensor.to(run_.device));
    window_batches_.push_back(std::move(part));
  }
}

}  // namespace detail
}  // namespace fulmen
