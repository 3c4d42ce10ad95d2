#include <fmt/format.h>
#include <fulmen/backend/allocator.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/cli/compare.h>
#include <fulmen/cli/layer_probe.h>
#include <fulmen/cli/loss_chart.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/metric_mode.h>
#include <fulmen/core/random.h>
#include <fulmen/core/signals.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/distributed/job.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/trainer/weights.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

// Fills in a Trial as the fit goes.
class TrialRecorder : public Callback {
 public:
  explicit TrialRecorder(Trial& trial) : trial_(&trial) {}

  // Reading the data may take more memory than training does, and would hide every difference.
  void on_train_start(Context& context) override {
    TensorMemoryMeter::restart_peak();
    if (context.device().is_cuda()) take_peak_gpu_bytes(context.device());
  }

  void on_train_batch_start(Context& /*context*/, const Batch& /*batch*/,
                            int64_t /*index*/) override {
    batch_start_ = std::chrono::steady_clock::now();
  }

  void on_before_backward(Context& /*context*/, const Loss& loss) override {
    weighted_loss_ += loss.value.item<double>() * loss.weight;
    weight_ += loss.weight;
  }

  void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    training_time_ += std::chrono::steady_clock::now() - batch_start_;
    if (context.global_step() == std::ssize(trial_->losses)) return;
    trial_->losses.push_back(std::exchange(weighted_loss_, 0) / std::exchange(weight_, 0));
    trial_->skipped_steps = context.skipped_steps();
    trial_->seconds_per_step = training_time_.count() / static_cast<double>(context.global_step());
  }

  void on_fit_end(Context& context) override {
    has_validation_ = context.has_validation();
    trial_->peak_bytes = context.device().is_cuda() ? take_peak_gpu_bytes(context.device())
                                                    : TensorMemoryMeter::peak_bytes();
  }
  bool has_validation() const { return has_validation_; }

 private:
  Trial* trial_;
  std::chrono::steady_clock::time_point batch_start_;
  Duration training_time_{0};
  double weighted_loss_ = 0;
  double weight_ = 0;
  bool has_validation_ = false;
};

// One batch's loss is mostly noise, so this is the mean over the last tenth of the run. A step is
// left out only if the reference has no finite loss there either: to overflow on the hard batches
// must not count as an improvement.
double final_training_loss(const std::vector<double>& losses,
                           const std::vector<double>& reference) {
  double sum = 0;
  double count = 0;
  for (size_t step = losses.size() - (losses.size() + 9) / 10; step < losses.size(); ++step) {
    if (!std::isfinite(losses[step]) && step < reference.size() && !std::isfinite(reference[step]))
      continue;
    sum += losses[step];
    ++count;
  }
  return sum / count;
}

// Options go only to the precisions that they mean something to.
AmpOptions amp_for(const std::string& precision, AmpOptions amp) {
  if (!policy_of(precision).has_16_bit_weights()) {
    amp.master_weights.reset();
    amp.keep_batchnorm_fp32.reset();
    amp.stochastic_rounding.reset();
  }
  if (!c10::isReducedFloatingType(policy_of(precision).compute_type())) amp.keep_fp32.clear();
  if (!policy_of(precision).autocast) amp.autocast_rules = "native";
  if (!policy_of(precision).float8) amp.fp8_exclude.clear();
  return amp;
}

std::string contender_name(const std::string& precision, const AmpOptions& amp) {
  const at::ScalarType own = policy_of(precision).compute_type();
  const bool changed = amp.dtype && own == (amp.dtype == "float16" ? at::kBFloat16 : at::kHalf);
  return changed ? precision + ":" + *amp.dtype : precision;
}

Config trial_config(Config config, const std::string& precision) {
  config.trainer.precision = precision;
  if (!config.trainer.devices.count()) config.trainer.devices = 1;
  config.trainer.amp = amp_for(precision, config.trainer.amp);
  config.trainer.enable_model_summary = false;
  // A sample after each run would bury the table.
  std::erase_if(config.callbacks,
                [](const auto& choice) { return choice.class_name == "PrintPrediction"; });
  return config;
}

// `start` is empty for a seed's first trial, which fills it. Seeding alone would not cover a module
// that takes its initial weights from elsewhere than LibTorch's generator.
Trial run_trial(const Config& config, const CompareOptions& compared, State& start,
                const Trial* reference) {
  Trial trial;
  seed_everything(config.seed);
  const auto module = config.model->build();
  const auto data = config.data->build();
  const State weights = weights_of(*module);
  if (start.empty()) {
    for (const auto& [name, tensor] : weights.tensors())
      start.set_tensor(name, tensor.detach().clone());
  }
  load_weights(*module, start, "the first precision's initial weights");

  const TensorMemoryMeter meter;
  // Counts the weights, which were made before the meter.
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : weights.tensors()) tensors.push_back(tensor);
  for (size_t index = 0; const at::Tensor& copy : converted_together(tensors, {}, /*copy=*/true))
    tensors[index++].set_data(copy);
  TrainerOptions options = config.trainer_options();
  const auto recorder = std::make_shared<TrialRecorder>(trial);
  options.callbacks.push_back(recorder);
  Trainer trainer(options);
  try {
    trainer.fit(*module, *data, config.run_options());
    if (trial.losses.empty())
      throw OptionError("trainer", "allows no training step, so there is nothing to compare.");
    if (recorder->has_validation()) trial.final_metrics = trainer.validate(*module, *data);
    if (compared.metric.value_or("").starts_with("test"))
      trial.final_metrics.merge(trainer.test(*module, *data));
    trial.final_metrics["train_loss"] =
        final_training_loss(trial.losses, (reference != nullptr ? *reference : trial).losses);
  } catch (const InputError&) {
    throw;
  } catch (const Interrupted& stop) {
    throw Interrupted(stop.signal(),
                      fmt::format("The comparison was stopped by {}.", signal_name(stop.signal())));
  } catch (const std::exception& error) {
    trial.failure = message_of(error);
  }
  return trial;
}

void refuse_what_cannot_be_compared(const Config& config, const CompareOptions& options) {
  if (config.ckpt_path)
    throw OptionError("ckpt_path",
                      "would resume a run, and compare starts each afresh. Use weights_path.");
  if (!config.plugins.empty())
    throw OptionError("trainer.plugins", "fixes the precision, which compare varies. Remove it.");
  if (config.trainer.devices.count().value_or(1) != 1 ||
      (config.trainer.join_job && Job::from_environment().value_or(Job()).size > 1)) {
    throw OptionError(
        "trainer.devices",
        "must be 1 for compare, which runs in one process. Set it to 1, and use no launcher.");
  }
  if (!config.trainer.amp.enabled)
    throw OptionError("amp.enabled", "makes every precision 32-true. Remove it.");
  if (config.trainer.max_time) {
    throw OptionError("trainer.max_time",
                      "would give the faster precisions more steps. Use max_steps instead.");
  }
  // Now, not once the first precisions have trained. An option that none of them can use is
  // refused.
  const AmpOptions& amp = config.trainer.amp;
  const bool used = std::ranges::any_of(options.precisions, [&](const std::string& precision) {
    return amp_for(precision, amp) == amp;
  });
  for (const std::string& precision : options.precisions)
    make_precision_plugin(precision, used ? amp_for(precision, amp) : amp);
}

// One batch of each loop finds mistakes early, and takes the process's warm-up off the first trial.
void rehearse(const Config& config, const CompareOptions& options) {
  Config rehearsal = trial_config(config, options.precisions.front());
  rehearsal.trainer.fast_dev_run = 1;
  State start;
  const Trial trial = run_trial(rehearsal, options, start, nullptr);
  if (!options.metric || !trial.failure.empty() || trial.final_metrics.contains(*options.metric))
    return;
  std::vector<std::string> names;
  for (const auto& entry : trial.final_metrics) names.push_back(entry.first);
  throw OptionError("metric",
                    fmt::format("must be train_loss or a validation or test metric, not '{}'. {}",
                                *options.metric, suggest(*options.metric, names)));
}

// One short fit in float32 serves all precisions.
void rank_layers(const Config& config, const CompareOptions& options) {
  std::vector<ShadowPrecision> shadows;
  for (const std::string& precision : options.precisions) {
    if (c10::isReducedFloatingType(policy_of(precision).compute_type())) {
      shadows.emplace_back(
          contender_name(precision, config.trainer.amp),
          make_precision_plugin(precision, amp_for(precision, config.trainer.amp)));
    }
  }
  if (shadows.empty())
    throw OptionError("precisions", "needs one with 16 bits or fewer to rank the layers by.");
  Config run = trial_config(config, "32-true");
  TrainerOptions& trainer = run.trainer;
  trainer.amp = {};
  // A fused kernel would hide the operations that a 16-bit run computes one by one.
  trainer.fast_kernels = false;
  trainer.max_epochs = -1;
  trainer.max_steps = options.batches;
  trainer.min_epochs = trainer.min_steps = std::nullopt;
  trainer.accumulate_grad_batches = trainer.log_every_n_steps = 1;
  trainer.num_sanity_val_steps = 0;
  trainer.limit_val_batches = BatchCount(0);
  trainer.enable_checkpointing = trainer.enable_progress_bar = false;
  // They would miss the validation.
  std::erase_if(run.callbacks, [](const auto& choice) {
    return choice.class_name == "ModelCheckpoint" || choice.class_name == "EarlyStopping";
  });
  confine_outputs(run);
  const auto probe = std::make_shared<LayerProbe>(std::move(shadows));
  TrainerOptions with_probe = run.trainer_options();
  with_probe.callbacks.push_back(probe);
  seed_everything(run.seed);
  const auto module = run.model->build();
  const auto data = run.data->build();
  RunOptions short_run = run.run_options();
  short_run.may_diverge = true;
  Trainer(with_probe).fit(*module, *data, short_run);

  std::vector<LayerError> all;
  for (const std::vector<LayerError>& errors : probe->ranking()) {
    if (errors.empty()) throw InputError("the model has no layer that computes in 16 bits.");
    print(layer_errors_text(errors));
    all.insert(all.end(), errors.begin(), errors.end());
  }
  const std::filesystem::path file = probe->run_dir() / kLayerErrorsFile;
  write_file_atomically(file, {layer_errors_csv(all)});
  print(fmt::format("All layers are in {}. To draw them: fulmen report {}", file.string(),
                    probe->run_dir().string()));
}

}  // namespace

int compare(const Config& config, const CompareOptions& options) {
  refuse_what_cannot_be_compared(config, options);
  if (options.layers) {
    rank_layers(config, options);
    return 0;
  }
  rehearse(config, options);
  // Now, not once all of them have trained.
  if (options.metric) mode_of(*options.metric, options.mode);
  const std::filesystem::path folder = create_version_folder(config.trainer.default_root_dir);

  std::vector<Contender> contenders;
  contenders.reserve(options.precisions.size());
  for (const std::string& precision : options.precisions)
    contenders.push_back({contender_name(precision, config.trainer.amp)});
  for (int64_t seed = 0; seed < options.seeds; ++seed) {
    State start;
    for (size_t index = 0; index < contenders.size(); ++index) {
      Config run = trial_config(config, options.precisions[index]);
      run.seed += seed;
      run.trainer.default_root_dir = folder / options.precisions[index];
      confine_outputs(run);
      note(fmt::format("Training in {}, seed {}", contenders[index].name, run.seed));
      const Trial* reference = index > 0 ? &contenders.front().trials.back() : nullptr;
      contenders[index].trials.push_back(run_trial(run, options, start, reference));
    }
  }

  const Judgement judgement = judge(contenders, options);
  print(judgement.report);
  write_file_atomically(folder / "comparison.txt", {judgement.report, "\n"});
  write_file_atomically(folder / "losses.svg", {loss_chart(contenders)});
  print(fmt::format("Results are in {}; the curves are in losses.svg", folder.string()));
  return judgement.any_worse ? 1 : 0;
}

}  // namespace fulmen::detail
