#include <fmt/format.h>
#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/cli/predict.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/data/tables/model_output.h>
#include <fulmen/distributed/group.h>

namespace fulmen::detail {
namespace {

// Batches are joined where their shapes allow, and numbered where they do not.
State joined(const std::vector<Batch>& predictions) {
  std::map<std::string, std::vector<at::Tensor>> by_name;
  for (const Batch& prediction : predictions) {
    for (const auto& [name, tensor] : prediction) by_name[name].push_back(at::atleast_1d(tensor));
  }
  State state;
  for (const auto& [name, parts] : by_name) {
    const at::IntArrayRef row = parts.front().sizes().slice(1);
    if (std::ranges::all_of(parts,
                            [&](const at::Tensor& part) { return part.sizes().slice(1) == row; })) {
      state.set_tensor(name, at::cat(parts));
      continue;
    }
    for (size_t index = 0; index < parts.size(); ++index)
      state.set_tensor(fmt::format("{}.{}", name, index), parts[index]);
  }
  return state;
}

// A data module tells of its target only while a run is under way.
struct DataInfoReader : Callback {
  void setup(Context& context, Stage /*stage*/) override { info = context.data().data_info(); }
  DataInfo info;
};

bool writes_table(const std::shared_ptr<Callback>& callback) {
  return dynamic_cast<const PredictionWriter*>(callback.get()) != nullptr;
}

}  // namespace

void PredictOptions::describe(Schema& schema) {
  schema.field("output", output,
               "A new .csv, .parquet or .safetensors file; by default one in the run folder");
}

void predict(Experiment& experiment, const PredictOptions& own) {
  namespace fs = std::filesystem;
  DataModule& data = experiment.data();
  TrainerOptions& options = experiment.trainer_options();
  RunOptions& run = experiment.run_options();
  const bool wants_tensors =
      lowercase(own.output.value_or("").extension().string()) == ".safetensors";
  if (wants_tensors && fs::exists(*own.output))
    throw OptionError("output", "names a file that is there already. Choose another name.");
  const bool is_listed = std::ranges::any_of(options.callbacks, writes_table);
  const bool has_default =
      !is_listed && options.fast_dev_run == 0 && !data.sample_name_column().empty();
  if (own.output ? !wants_tensors : has_default)
    options.callbacks.push_back(
        std::make_shared<PredictionWriter>(PredictionWriterOptions{own.output}));
  run.return_predictions = wants_tensors || std::ranges::none_of(options.callbacks, writes_table);
  const auto reader = std::make_shared<DataInfoReader>();
  options.callbacks.push_back(reader);

  Trainer& trainer = experiment.trainer();
  std::vector<Batch> predictions = trainer.predict(experiment.module(), data, run);
  for (Batch& prediction : predictions) {
    if (const auto text = data.render(prediction))
      print(*text + (prediction.contains("answer") ? "\n" : ""));
    prediction = in_units_of_target(std::move(prediction), reader->info);
  }
  if (!run.return_predictions || (options.fast_dev_run > 0 && !wants_tensors) ||
      Group::current().rank() != 0)
    return;
  const auto folder = trainer.run_dir();
  const fs::path path = wants_tensors
                            ? *own.output
                            : (folder ? *folder : create_version_folder(options.default_root_dir)) /
                                  "predictions.safetensors";
  create_folder(path.parent_path());
  write_safetensors(path, joined(predictions));
  // On stderr, so that stdout holds the text alone.
  note(fmt::format("Predictions are in {}", path.string()));
}

}  // namespace fulmen::detail
