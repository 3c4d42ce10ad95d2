#include <fmt/format.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/distributed/message.h>
#include <fulmen/trainer/loops/evaluation.h>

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

void EvaluationLoop::pass(const Readers& readers, const ValidationEvents& events, int64_t limit) {
  // What is pending belongs to the outer loop.
  sync_.flush("the start of an evaluation");
  LoopMetrics metrics;
  const Assignment logs_here(log_.loop, &metrics);
  const Assignment counts_here(num_batches_, batches_of(*readers.front(), limit));
  const auto leave_nothing_behind = c10::make_scope_exit([this] { backlog_.flush_or_drop(); });
  const EvaluationMode mode(runner_.module());

  hooks_.call(table().start);
  hooks_.call(table().epoch_start);
  for (size_t index = 0; index < readers.size(); ++index) {
    BatchReader& reader = *readers[index];
    const Assignment this_loader(loader_index_, index);
    num_batches_ = batches_of(reader, limit);
    if (readers.size() > 1) metrics.set_loader(index);
    // Always epoch 0, so that every pass sees the same samples.
    reader.seek(0, 0, limit < 0 ? std::nullopt : std::optional(limit));
    while (has_step_) {
      const std::optional<BatchItem> item = runner_.next_batch(reader);
      if (!item) break;
      events.before_batch();
      evaluate_batch(*item);
      backlog_.add([&, step = batches_done] { log_.write_row(metrics.take_step_row(), step); });
      if (has_step_ && !is_sanity_check_) ++batches_done;
    }
  }
  sync_.flush("the end of an evaluation");
  explain_non_finite(log_.publish_epoch(metrics));
  hooks_.call(table().epoch_end);
  hooks_.call(kAfterEvaluation);
  log_.write_row(log_.publish_epoch(metrics), log_.moment().step);

  log_.loop = nullptr;
  events.before_end();
  hooks_.call(table().end);
}

void EvaluationLoop::explain_non_finite(const Metrics& results) {
  const auto [in_data, origin] = std::exchange(suspects_, {});
  for (const auto& [name, value] : results) {
    if (std::isfinite(value)) continue;
    runner_.diagnosis().distrust_evaluation();
    // Another metric may just be undefined, as the precision of a class that is never predicted is.
    const std::string& cause = in_data.empty() ? origin : in_data;
    if (name.find("loss") != std::string::npos && !cause.empty() && explained_.insert(name).second)
      warn(fmt::format("{} is not finite: {}.", name, cause));
  }
}

void EvaluationLoop::evaluate_batch(const BatchItem& item) {
  const Batch batch = item.for_hooks();
  const bool is_test = stage_ == Stage::test;
  const std::string_view name = is_test ? "test_step" : "validation_step";
  const size_t earlier_work = backlog_.added();
  log_.loop->set_batch(batch.size());
  hooks_.call(table().batch_start, batch, item.index);
  bool& is_watched = runner_.diagnosis().watches_evaluation;
  const Assignment first_in_any_case(is_watched, is_watched || item.index == 0);
  runner_.forward(name, [&] {
    try {
      if (item.has_samples)
        (runner_.module().*(is_test ? &Module::test_step : &Module::validation_step))(batch,
                                                                                      item.index);
    } catch (const MissingStep& missing) {
      if (stage_ != Stage::fit) throw;
      warn(fmt::format("skipping validation: {}", missing.what()));
      has_step_ = false;
    }
  });
  const auto found = runner_.suspects_in(item);
  for (size_t kind = 0; kind < found.size(); ++kind) {
    if (suspects_[kind].empty()) suspects_[kind] = found[kind];
  }
  backlog_.flush_behind(earlier_work);
  if (item.index == 0) has_step_ = !sync_.group().any(name, !has_step_);
  hooks_.call(table().batch_end, batch, item.index);
  log_.loop->set_batch(std::nullopt);
}

void EvaluationLoop::sanity_check(const Readers& readers, int64_t batches) {
  const Assignment same_metrics(log_.store, log_.store);
  const Assignment no_rows(log_.writes_rows, false);
  const Assignment checking(is_sanity_check_, true);
  hooks_.call(kSanityCheckStart);
  pass(readers, {}, batches);
  hooks_.call(kSanityCheckEnd);
}

Batch EvaluationLoop::predict_batch(const Batch& batch, int64_t index) {
  hooks_.call(kPredictBatchStart, batch, index);
  Batch prediction;
  runner_.forward("predict_step",
                  [&] { prediction = runner_.module().predict_step(batch, index); });
  hooks_.call(kPredictBatchEnd, prediction, batch, index);
  return prediction;
}

std::vector<Batch> EvaluationLoop::predict(const Readers& readers, bool keeps) {
  std::vector<Batch> predictions;
  if (readers.empty()) return predictions;
  BatchReader& reader = *readers.front();
  num_batches_ = batches_of(reader, -1);
  const EvaluationMode mode(runner_.module());

  hooks_.call(kPredictStart);
  hooks_.call(kPredictEpochStart);
  reader.seek(0, 0, std::nullopt);
  while (const std::optional<BatchItem> item = runner_.next_batch(reader)) {
    if (!item->has_samples) continue;
    const Batch prediction = predict_batch(item->batch, item->index);
    if (keeps) predictions.push_back(on_cpu(prediction));
  }
  hooks_.call(kPredictEpochEnd);
  hooks_.call(kPredictEnd);
  return predictions_of_all_ranks(sync_.group(), predictions);
}

}  // namespace fulmen::detail
