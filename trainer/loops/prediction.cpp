// The loop of Trainer::predict.
#include <fulmen/trainer/loops/evaluation.h>

namespace fulmen::detail {
namespace {

// `own` holds batches rank, rank + size, ...
std::vector<Batch> predictions_of_all_ranks(Group& group, const std::vector<Batch>& own,
                                            int64_t batches) {
  if (!group.is_job()) return own;
  MessageWriter message;
  for (const Batch& prediction : own) {
    State tensors;
    message.number(prediction.end() - prediction.begin());
    for (const auto& [name, tensor] : prediction) {
      message.text(name);
      if (tensor.defined()) tensors.set_tensor(name, tensor);
    }
    message.state(tensors);
  }
  const std::vector<std::string> messages = group.exchange("the predictions", message.bytes());
  std::vector<MessageReader> readers(messages.begin(), messages.end());
  std::vector<Batch> all(batches);
  for (int64_t index = 0; index < batches; ++index) {
    MessageReader& reader = readers[index % group.size()];
    for (auto left = reader.number<ptrdiff_t>(); left > 0; --left)
      all[index].set(reader.text(), {});
    const State tensors = reader.state();
    for (const auto& [name, tensor] : tensors.tensors()) all[index].set(name, tensor);
  }
  return all;
}

}  // namespace

std::vector<Batch> predict(Run& run) {
  EvaluationSource source = prepare_evaluation(run, run.data().predict_dataloader(), "predict",
                                               run.options().limit_predict_batches);
  std::vector<Batch> predictions;
  if (source.batches == 0) return predictions;
  run.status().num_batches = source.batches;
  const EvaluationMode mode(run.module());

  run.call_and_settle("on_predict_start", &Hooks::on_predict_start);
  run.call_and_settle("on_predict_epoch_start", &Hooks::on_predict_epoch_start);
  for (int64_t index = run.global_rank(); index < source.batches; index += run.world_size()) {
    if (index == 0 || run.world_size() > 1)
      source.loader.seek(0, index, run.world_size() > 1 ? index + 1 : source.batches);
    const Batch batch = run.next_batch(source.loader).value();
    run.call("on_predict_batch_start", &Hooks::on_predict_batch_start, batch, index);
    Batch prediction;
    run.watch(run.module(), "predict_step", [&] {
      const ForwardScope scope = run.forward_scope();
      prediction = run.module().predict_step(batch, index);
    });
    run.call("on_predict_batch_end", &Hooks::on_predict_batch_end, prediction, batch, index);
    predictions.push_back(on_cpu(prediction));
  }
  run.call_and_settle("on_predict_epoch_end", &Hooks::on_predict_epoch_end);
  run.call_and_settle("on_predict_end", &Hooks::on_predict_end);
  return predictions_of_all_ranks(run.group(), predictions, source.batches);
}

}  // namespace fulmen::detail
