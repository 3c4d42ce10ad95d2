#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/InferenceMode.h>
#include <fulmen/cli/replica.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/built_in_data.h>

namespace fulmen::detail {

Replica::Replica(const SavedModel& saved, uint64_t number) {
  const c10::InferenceMode ordinary_tensors(false);
  RunOptions run = saved.run;
  // The config's seed, since a checkpoint may leave out frozen weights that follow from it.
  const OwnGenerator own(run.generator.emplace(at::detail::createCPUGenerator(saved.config.seed)));
  const Assignment known(config_facts(), run.config_facts.get());
  try {
    module_ = saved.make_module();
    if (!module_) throw Error("the function that builds a Predictor's module has returned null.");
    data_ = saved.config.data ? saved.config.data->build() : std::make_unique<DataModule>();
    session_ = std::make_unique<PredictionSession>(saved.config.trainer_options(), *module_, *data_,
                                                   run, saved.checkpoint);
  } catch (const OptionError& error) {
    locate(error, saved.config.source);
  }
  info_ = data_->data_info();
  classes_ = ClassReader(info_.classes);
  if (number > 0) branch_random_state(number, c10::kCPU);
}

State Replica::parameter_values() const {
  State values = session_->weights();
  for (const auto& buffer : module_->named_buffers()) values.erase(buffer.key());
  return values;
}

void Replica::share(const std::vector<at::Tensor>& parameters) const {
  const std::vector<at::Tensor> own = module_->parameters();
  for (size_t index = 0; index < own.size(); ++index) {
    if (own[index].defined()) own[index].set_data(parameters.at(index));
  }
}

void Replica::add_unseen(const Batch& batch, std::span<Prediction> own) {
  const auto& data = dynamic_cast<const BuiltInData&>(*data_);
  for (int64_t sample = 0; Prediction& prediction : own) {
    prediction.unseen = data.unseen_in(batch, sample++);
    for (const std::string& column : prediction.unseen) {
      // Once, or it would flood a server's log.
      if (!told_unseen_.insert(column).second) continue;
      warn(printable("no training row has this row's value of '" + column +
                     "', so the model gets zeros for it. Prediction::unseen marks such rows."));
    }
  }
}

void Replica::add_target(const std::string& output, const at::Tensor& values,
                         std::span<Prediction> own) {
  if (info_.is_regression && values.size(1) == 1) {
    const at::Tensor numbers = values.to(at::kDouble).contiguous();
    for (const double* next = numbers.const_data_ptr<double>(); Prediction& prediction : own)
      prediction.value = *next++;
    return;
  }
  const std::optional<ClassReader::Result> read = classes_.read(output, values);
  if (!read) return;
  const at::Tensor& chances = read->probabilities;
  const int64_t count = chances.defined() ? chances.size(1) : 0;
  for (size_t sample = 0; sample < own.size(); ++sample) {
    own[sample].label = read->names[sample].value_or("");
    for (int64_t label = 0; label < count; ++label) {
      own[sample].probabilities.emplace(classes_.name_of(label),
                                        chances.const_data_ptr<float>()[sample * count + label]);
    }
  }
}

void Replica::add_predictions(const Batch& batch, std::vector<Prediction>& predictions) {
  const int64_t samples = batch.size();
  predictions.resize(predictions.size() + samples);
  const std::span<Prediction> own = std::span(predictions).last(samples);
  add_unseen(batch, own);
  const Batch results = predict(batch);
  if (samples == 1) own.front().text = data_->render(results).value_or("");
  const std::string main = main_output(results);
  for (const auto& [name, tensor] : results) {
    if (!tensor.defined()) continue;
    const at::Tensor rows = unsqueezed(tensor, samples);
    const bool has_rows = rows.size(0) == samples;
    for (int64_t sample = 0; sample < samples; ++sample)
      own[sample].outputs.set(name, has_rows ? rows[sample] : tensor);
    if (name == main && has_rows && rows.numel() > 0)
      add_target(name, rows.dim() == 2 ? rows : rows.reshape({samples, -1}), own);
  }
}

}  // namespace fulmen::detail
