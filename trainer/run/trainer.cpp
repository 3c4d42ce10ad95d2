#include <fulmen/backend/device/gpu.h>
#include <fulmen/distributed/launcher.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/trainer/model_summary.h>
#include <fulmen/trainer/progress_bar.h>
#include <fulmen/trainer/run/fit.h>
#include <fulmen/trainer/trainer.h>

#include <algorithm>
#include <cstdlib>

namespace fulmen {
namespace {

using Role = Callback::Role;

/// Loaders that a Trainer was given without a data module.
class GivenLoaders : public DataModule {
 public:
  GivenLoaders(const std::optional<DataLoader>& train, std::vector<DataLoader> others)
      : train_(train), others_(std::move(others)) {}

  std::optional<DataLoader> train_dataloader() override { return train_; }
  std::optional<DataLoader> val_dataloader() override { return first_other(); }
  std::optional<DataLoader> test_dataloader() override { return first_other(); }
  std::optional<DataLoader> predict_dataloader() override { return first_other(); }
  std::vector<DataLoader> val_dataloaders() override { return others_; }

 private:
  std::optional<DataLoader> first_other() const {
    return others_.empty() ? std::nullopt : std::optional(others_.front());
  }

  std::optional<DataLoader> train_;
  std::vector<DataLoader> others_;
};

void refuse_nulls(const auto& objects, const std::string& option) {
  if (std::ranges::count(objects, nullptr) > 0) {
    throw OptionError("trainer." + option, "holds a null pointer. Leave that entry out.");
  }
}

std::vector<std::shared_ptr<Callback>> callbacks_in_order(const TrainerOptions& options) {
  refuse_nulls(options.callbacks, "callbacks");
  auto callbacks = options.callbacks;
  const auto has = [&](Role role) {
    return std::ranges::count(callbacks, role, &Callback::role) > 0;
  };
  const auto refuse_if_disabled = [&](Role role, bool enabled, const std::string& option) {
    if (has(role) && !enabled) {
      throw OptionError(
          "trainer." + option,
          "is false, but a callback for that purpose is listed. Remove one of the two.");
    }
  };
  refuse_if_disabled(Role::progress_bar, options.enable_progress_bar, "enable_progress_bar");
  refuse_if_disabled(Role::checkpoint, options.enable_checkpointing, "enable_checkpointing");
  if (options.enable_progress_bar && !has(Role::progress_bar)) {
    callbacks.push_back(std::make_shared<ProgressBar>());
  }
  if (options.enable_model_summary && !has(Role::model_summary)) {
    callbacks.push_back(std::make_shared<ModelSummary>());
  }
  std::ranges::stable_partition(
      callbacks, [](const auto& callback) { return callback->role() != Role::checkpoint; });
  return callbacks;
}

void refuse_missing_bfloat16(const detail::TrainerParts& parts) {
  if (!parts.placement.device.is_cuda()) return;
  const detail::PrecisionSettings& settings = detail::settings_of(*parts.precision);
  const detail::GpuModel gpu = detail::gpu_model(parts.placement.device);
  if (gpu.has_bfloat16 ||
      (settings.autocast != at::kBFloat16 && settings.cast.weights != at::kBFloat16))
    return;
  throw OptionError("trainer.precision",
                    "computes in bfloat16, which the " + gpu.name +
                        " lacks: that takes an Ampere card or newer. Use 16-mixed.");
}

Metrics execute(detail::Run& run, const std::function<void()>& loop) {
  run.within([&] {
    run.set_up();
    loop();
    run.tear_down();
  });
  return run.context.metrics();
}

}  // namespace

std::unique_ptr<detail::TrainerParts> detail::make_parts(const TrainerOptions& given) {
  refuse_nulls(given.loggers, "loggers");
  refuse_nulls(given.plugins, "plugins");
  TrainerOptions valid = given;
  // A strategy of the user's may have any name.
  if (given.strategy.custom) valid.strategy.name = "ddp";
  valid = checked(valid, "trainer");
  valid.strategy.custom = given.strategy.custom;
  // The workers run this program again, and carry on from here in this process's place.
  if (const int64_t workers = detail::workers_to_launch(valid); workers > 0)
    std::exit(detail::launch_workers(workers));
  const detail::Placement placement = detail::place(valid);
  const TrainerOptions options = detail::in_effect(valid);
  auto parts = std::make_unique<detail::TrainerParts>(detail::TrainerParts{
      .options = options,
      .placement = placement,
      .callbacks = callbacks_in_order(given),
      .precision = options.plugins.empty()
                       ? detail::make_precision_plugin(options.precision, options.amp)
                       : options.plugins.front(),
      .strategy = detail::make_strategy(valid.strategy),
      .output = detail::RunOutput(options, *placement.group)});
  refuse_missing_bfloat16(*parts);
  return parts;
}

Trainer::Trainer(const TrainerOptions& options) : parts_(detail::make_parts(options)) {}
Trainer::~Trainer() = default;

Metrics Trainer::fit(Module& module, DataModule& data, const RunOptions& run) {
  detail::Run whole(*parts_, module, data, Stage::fit, run);
  return execute(whole, [&] {
    detail::Fit fit(whole);
    fit.start();
    fit.advance();
    fit.finish();
  });
}

Metrics Trainer::validate(Module& module, DataModule& data, const RunOptions& run) {
  detail::Run validation(*parts_, module, data, Stage::validate, run);
  return execute(validation,
                 [&] { validation.evaluation.evaluate(validation.prepare_evaluation()); });
}

Metrics Trainer::test(Module& module, DataModule& data, const RunOptions& run) {
  detail::Run test(*parts_, module, data, Stage::test, run);
  return execute(test, [&] { test.evaluation.evaluate(test.prepare_evaluation()); });
}

std::vector<Batch> Trainer::predict(Module& module, DataModule& data, const RunOptions& run) {
  detail::Run prediction(*parts_, module, data, Stage::predict, run);
  std::vector<Batch> results;
  execute(prediction, [&] {
    results =
        prediction.evaluation.predict(prediction.prepare_evaluation(), run.return_predictions);
  });
  return results;
}

Metrics Trainer::fit(Module& module, const DataLoader& train, const ValLoaders& val,
                     const RunOptions& run) {
  GivenLoaders data(train, val.all);
  return fit(module, data, run);
}

Metrics Trainer::validate(Module& module, const DataLoader& loader, const RunOptions& run) {
  GivenLoaders data(std::nullopt, {loader});
  return validate(module, data, run);
}

Metrics Trainer::test(Module& module, const DataLoader& loader, const RunOptions& run) {
  GivenLoaders data(std::nullopt, {loader});
  return test(module, data, run);
}

std::vector<Batch> Trainer::predict(Module& module, const DataLoader& loader,
                                    const RunOptions& run) {
  GivenLoaders data(std::nullopt, {loader});
  return predict(module, data, run);
}

std::optional<std::filesystem::path> Trainer::run_dir() const {
  return parts_->output.existing_folder();
}

}  // namespace fulmen
