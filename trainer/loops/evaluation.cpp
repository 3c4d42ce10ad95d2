#include <fmt/format.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/distributed/message.h>
#include <fulmen/trainer/run.h>

namespace fulmen::detail {
namespace {

int64_t batches_of(const BatchReader& reader, int64_t limit) {
  const int64_t size = reader.size().value_or(limit);
  return limit < 0 ? size : std::min(size, limit);
}

// The ranks have taken the batches in turn.
std::vector<Batch> predictions_of_all_ranks(Group& group, const std::vector<Batch>& own) {
  if (!group.is_job()) return own;
  MessageWriter message;
  for (const Batch& prediction : own) message.state(state_of_batch(prediction));
  const std::vector<std::string> messages = group.exchange("the predictions", message.bytes());
  std::vector<MessageReader> readers(messages.begin(), messages.end());
  std::vector<Batch> all;
  while (!std::ranges::all_of(readers, &MessageReader::at_end)) {
    for (MessageReader& reader : readers) {
      if (!reader.at_end()) all.push_back(batch_of_state(reader.state()));
    }
  }
  return all;
}

}  // namespace

void ModuleModes::remember(const torch::nn::Module& module) {
  is_training_.emplace(&module, module.is_training());
  for (const auto& child : module.children()) remember(*child);
}

bool ModuleModes::restore(torch::nn::Module& module) const {
  const auto was = is_training_.find(&module);
  bool has_changed = was != is_training_.end() && was->second != module.is_training();
  // Parents come first, since `train` also sets their children.
  if (has_changed) module.train(was->second);
  for (const auto& child : module.children()) has_changed = restore(*child) || has_changed;
  return has_changed;
}

EvaluationMode::EvaluationMode(torch::nn::Module& module) : module_(module), modes_(module) {
  module.eval();
}

EvaluationMode::~EvaluationMode() { modes_.restore(module_); }

Readers make_readers(Run& run, const std::vector<DataLoader>& loaders,
                     const ReaderOptions& options) {
  Readers readers;
  for (const DataLoader& loader : loaders)
    readers.push_back(make_reader(loader, options, run.trainer.placement, run.step.errors));
  if (std::ranges::all_of(readers, [](const auto& reader) { return reader->size() == 0; }))
    readers.clear();
  return readers;
}

const EvaluationHooks& EvaluationLoop::hooks() const {
  return run_.stage == Stage::test ? kTest : kValidation;
}

void EvaluationLoop::pass(const Readers& readers, const Events& events, int64_t limit) {
  // What is pending belongs to the outer loop.
  run_.boundary.flush("the start of an evaluation");
  MetricLog& log = run_.log;
  LoopMetrics metrics;
  const Assignment logs_here(log.loop, &metrics);
  const Assignment counts_here(num_batches_, batches_of(*readers.front(), limit));
  const auto leave_nothing_behind = c10::make_scope_exit([this] { run_.backlog.flush_or_drop(); });
  const EvaluationMode mode(run_.module);

  run_.hooks.call(hooks().start);
  run_.hooks.call(hooks().epoch_start);
  for (size_t index = 0; index < readers.size(); ++index) {
    BatchReader& reader = *readers[index];
    const Assignment this_loader(loader_index_, index);
    num_batches_ = batches_of(reader, limit);
    if (readers.size() > 1) metrics.set_loader(index);
    // Always epoch 0, so that every pass sees the same samples.
    reader.seek(0, 0, limit < 0 ? std::nullopt : std::optional(limit));
    while (has_step_) {
      const std::optional<BatchItem> item = run_.next_batch(reader);
      if (!item) break;
      events.before_batch();
      evaluate_batch(*item);
      run_.backlog.add([&, step = batches_done] { log.write_row(metrics.take_step_row(), step); });
      if (has_step_ && !is_sanity_check_) ++batches_done;
    }
  }
  run_.boundary.flush("the end of an evaluation");
  log.publish_epoch(metrics);
  run_.hooks.call(hooks().epoch_end);
  run_.hooks.call(kAfterEvaluation);
  log.write_row(log.publish_epoch(metrics), log.row_step());

  log.loop = nullptr;
  events.before_end();
  run_.hooks.call(hooks().end);
}

void EvaluationLoop::evaluate_batch(const BatchItem& item) {
  const Batch batch = item.for_hooks();
  const bool is_test = run_.stage == Stage::test;
  const std::string_view name = is_test ? "test_step" : "validation_step";
  const size_t earlier_work = run_.backlog.added();
  run_.log.loop->set_batch(batch.size());
  run_.hooks.call(hooks().batch_start, batch, item.index);
  run_.forward(name, [&] {
    try {
      if (item.has_samples)
        (run_.module.*(is_test ? &Module::test_step : &Module::validation_step))(batch, item.index);
    } catch (const MissingStep& missing) {
      if (run_.stage != Stage::fit) throw;
      warn(fmt::format("skipping validation: {}", missing.what()));
      has_step_ = false;
    }
  });
  run_.backlog.flush_behind(earlier_work);
  if (item.index == 0) has_step_ = !run_.group.any(name, !has_step_);
  run_.hooks.call(hooks().batch_end, batch, item.index);
  run_.log.loop->set_batch(std::nullopt);
}

void EvaluationLoop::sanity_check(const Readers& readers) {
  // Its metrics are forgotten afterwards.
  const Assignment same_metrics(run_.log.store, run_.log.store);
  const Assignment no_rows(run_.log.writes_rows, false);
  const Assignment checking(is_sanity_check_, true);
  run_.hooks.call(kSanityCheckStart);
  pass(readers, {}, run_.options.num_sanity_val_steps);
  run_.hooks.call(kSanityCheckEnd);
}

Readers EvaluationLoop::prepare(const std::vector<DataLoader>& loaders, const std::string& split,
                                const BatchCount& limit) {
  if (loaders.empty()) {
    throw OptionError(
        "data",
        fmt::format(
            "has nothing for '{0}'. Set that option of the data, or override {0}_dataloader.",
            split));
  }
  // Predictions need not have a row for each sample, so there the ranks take whole batches in turn.
  Readers readers = make_readers(run_, loaders,
                                 {.limit = limit,
                                  .limit_name = "limit_" + split + "_batches",
                                  .whole_batches = run_.stage == Stage::predict});
  run_.step.strategy.setup();
  run_.open_output();
  return readers;
}

void EvaluationLoop::evaluate() {
  const TrainerOptions& options = run_.options;
  const Readers readers =
      run_.stage == Stage::test
          ? prepare(run_.data.test_dataloaders(), "test", options.limit_test_batches)
          : prepare(run_.data.val_dataloaders(), "val", options.limit_val_batches);
  if (!readers.empty()) pass(readers, {}, -1);
}

std::vector<Batch> EvaluationLoop::predict() {
  std::vector<DataLoader> loaders;
  if (const auto loader = run_.data.predict_dataloader()) loaders.push_back(*loader);
  const Readers readers = prepare(loaders, "predict", run_.options.limit_predict_batches);
  std::vector<Batch> predictions;
  if (readers.empty()) return predictions;
  BatchReader& reader = *readers.front();
  num_batches_ = batches_of(reader, -1);
  const EvaluationMode mode(run_.module);

  run_.hooks.call(kPredictStart);
  run_.hooks.call(kPredictEpochStart);
  reader.seek(0, 0, std::nullopt);
  while (const std::optional<BatchItem> item = run_.next_batch(reader)) {
    if (!item->has_samples) continue;
    run_.hooks.call(kPredictBatchStart, item->batch, item->index);
    Batch prediction;
    run_.forward("predict_step",
                 [&] { prediction = run_.module.predict_step(item->batch, item->index); });
    run_.hooks.call(kPredictBatchEnd, prediction, item->batch, item->index);
    if (run_.run_options.return_predictions) predictions.push_back(on_cpu(prediction));
  }
  run_.hooks.call(kPredictEpochEnd);
  run_.hooks.call(kPredictEnd);
  return predictions_of_all_ranks(run_.group, predictions);
}

}  // namespace fulmen::detail
