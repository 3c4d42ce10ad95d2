#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/trainer/trainer_options.h>

namespace fulmen {
namespace {

void describe_hardware(Schema& schema, TrainerOptions& options) {
  schema
      .field("accelerator", options.accelerator, "Where to train; auto takes a GPU if there is one")
      .one_of({"auto", "cpu", "gpu", "cuda"});
  schema.field("devices", options.devices,
               "Processes on each node; auto is one for each GPU, or one on the CPU");
  schema.field("num_nodes", options.num_nodes, "Machines in the job; by default, as launched")
      .min(1);
  schema.field("strategy", options.strategy,
               "How several ranks train together; see --help strategy");
  schema
      .field("update_kernels", options.update_kernels,
             "What unscales, clips and steps on a GPU: ATen's operations, or fulmen's kernels")
      .one_of({"auto", "aten", "cuda"});
  schema.field("benchmark", options.benchmark,
               "Have cuDNN time its algorithms, and keep the fastest");
  schema.field("sync_batchnorm", options.sync_batchnorm,
               "Batch norm takes its statistics over the samples of all ranks");
  schema.field("use_distributed_sampler", options.use_distributed_sampler,
               "Must be true on several ranks");
}

void describe_absent_options(Schema& schema) {
  schema.unsupported("barebones", {"false"}, "Use 'logger' and the 'enable_' options instead.");
  schema.unsupported("model_registry", {}, "Checkpoints are only written to disk.");
  for (const char* name : {"inference_mode", "enable_autolog_hparams"}) {
    schema.without_effect(name);
  }
}

void apply_fast_dev_run(TrainerOptions& options) {
  const int64_t batches = options.fast_dev_run;
  note(fmt::format("fast_dev_run: {} batch(es) of each loop, with no logs or checkpoints.",
                   batches));
  options.limit_train_batches = options.limit_val_batches = batches;
  options.limit_test_batches = options.limit_predict_batches = batches;
  options.max_steps = batches;
  options.max_epochs = 1;
  options.num_sanity_val_steps = 0;
  options.val_check_interval = BatchCount(1.0);
  options.check_val_every_n_epoch = 1;
  options.enable_checkpointing = options.logger = false;
  options.loggers.clear();
}

}  // namespace

void TrainerOptions::describe(Schema& schema) {
  schema.field(
      "precision", precision,
      "32-true, 64-true, 16-mixed, bf16-mixed, fp8-mixed, 16-true, bf16-true, or O0 to O3");
  schema
      .field("max_epochs", max_epochs,
             "Stop after this many epochs; -1 for never. By default 1000, unless max_steps or "
             "max_time is set")
      .min(-1);
  schema.field("min_epochs", min_epochs, "Do not stop early before this many epochs").min(0);
  schema.field("max_steps", max_steps, "Stop after this many windows, skipped or not; -1 for never")
      .min(-1);
  schema.field("min_steps", min_steps, "Do not stop early before this many windows").min(0);
  schema.field("max_time", max_time, "Stop after this long: DD:HH:MM:SS, or as in {hours: 12}");
  schema
      .field("accumulate_grad_batches", accumulate_grad_batches,
             "Batches in a window, which makes one step")
      .min(1);
  schema
      .field("gradient_clip_val", gradient_clip_val,
             "Clip the true gradients at this; 0 for no clip")
      .min(0)
      .allow_infinity();
  schema
      .field("gradient_clip_algorithm", gradient_clip_algorithm,
             "Clip the total norm, or each value")
      .one_of({"norm", "value"});
  schema.field("gradient_clip_norm_type", gradient_clip_norm_type, "The p of that norm; may be inf")
      .above(0)
      .allow_infinity();
  schema.field("limit_train_batches", limit_train_batches, "Training batches per epoch");
  schema.field("limit_val_batches", limit_val_batches, "Validation batches; 0 for no validation");
  schema.field("limit_test_batches", limit_test_batches, "Test batches");
  schema.field("limit_predict_batches", limit_predict_batches, "Prediction batches");
  schema.field("val_check_interval", val_check_interval,
               "Training batches, or time, between validations");
  schema
      .field("check_val_every_n_epoch", check_val_every_n_epoch,
             "Validate only in every nth epoch; null lets val_check_interval count across epochs")
      .min(1);
  schema
      .field("num_sanity_val_steps", num_sanity_val_steps,
             "Validation batches to try before training; -1 for all")
      .min(-1);
  schema
      .field("reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs,
             "Ask the data for new loaders at the start of every nth epoch; 0 for never")
      .min(0);
  schema
      .field("log_every_n_steps", log_every_n_steps, "Windows between rows of metrics; 0 for none")
      .min(0);
  schema
      .field("fast_dev_run", fast_dev_run,
             "Run this many batches (true is 1) of each loop, and write nothing")
      .alias("true", "1")
      .alias("false", "0")
      .min(0);
  schema.field("overfit_batches", overfit_batches,
               "Train and validate on the same few batches in every epoch");
  schema.field("deterministic", deterministic, "Use only deterministic operations");
  schema.field("detect_anomaly", detect_anomaly,
               "Fail at the operation whose backward pass makes a NaN");
  schema
      .field("profiler", profiler,
             "Print where the time goes, or write a Chrome trace into the run folder")
      .one_of({"simple", "trace"});
  schema.field("enable_checkpointing", enable_checkpointing, "Keep checkpoints/last.safetensors");
  schema
      .field(
          "save_last_every_n_epochs", save_last_every_n_epochs,
          "Write that file only in every nth epoch, at the end and on a signal; 0 for in no epoch")
      .min(0);
  schema.field("enable_progress_bar", enable_progress_bar, "Show progress");
  schema.field("enable_model_summary", enable_model_summary, "List the model's parts at the start");
  schema.field("default_root_dir", default_root_dir, "Each run gets a new version_N folder here");
  schema.field("save_frozen_weights", save_frozen_weights,
               "False leaves frozen weights out of checkpoints, which then need the same base");
  schema.field("fast_kernels", fast_kernels,
               "False leaves the forward and backward passes to LibTorch's own CPU kernels");
  schema.field("handle_signals", handle_signals,
               "Save and stop on SIGTERM, SIGINT and SIGUSR1; false leaves signals alone");
  schema.field("join_job", join_job,
               "False trains alone, though SLURM or torchrun has started several processes");
  describe_hardware(schema, *this);
  describe_absent_options(schema);
}

namespace detail {

std::string Codec<Determinism>::name() { return "true, false or warn"; }

Determinism Codec<Determinism>::read(const Node& node) {
  if (lowercase(node.text) == "warn") return Determinism::warn;
  const auto strict = node.as_boolean();
  if (!strict) refuse_value(node, name());
  return *strict ? Determinism::strict : Determinism::off;
}

Node Codec<Determinism>::write(Determinism value) {
  return value == Determinism::warn ? Node::string("warn")
                                    : Codec<bool>::write(value == Determinism::strict);
}

using CountOrTime = std::variant<BatchCount, Duration>;

std::string Codec<CountOrTime>::name() { return "count, fraction or duration"; }

CountOrTime Codec<CountOrTime>::read(const Node& node) {
  if (node.is_map() || node.text.find(':') != std::string::npos) return Codec<Duration>::read(node);
  const BatchCount count = Codec<BatchCount>::read(node);
  if (!count.is_fraction() && count.value() == 0) refuse_value(node, "at least 1 batch");
  return count;
}

Node Codec<CountOrTime>::write(const CountOrTime& value) {
  return std::visit([]<class T>(const T& held) { return Codec<T>::write(held); }, value);
}

TrainerOptions in_effect(TrainerOptions options) {
  options.precision = policy_of(options.precision).name;
  if (options.plugins.size() > 1) {
    throw OptionError("trainer.plugins", "holds more than one precision plugin. Keep one.");
  }
  if (!options.plugins.empty() && (options.precision != "32-true" || options.amp != AmpOptions())) {
    throw OptionError("trainer.plugins",
                      "takes the place of 'precision' and 'amp'. Remove those, or the plugin.");
  }
  if (options.fast_dev_run > 0) apply_fast_dev_run(options);
  if (options.overfit_batches.value() > 0) {
    const auto is_set = [&](const BatchCount& limit) {
      return options.fast_dev_run == 0 && (!limit.is_fraction() || limit.value() != 1);
    };
    warn_if_unused(is_set(options.limit_train_batches), "trainer.limit_train_batches",
                   "beside overfit_batches");
    warn_if_unused(is_set(options.limit_val_batches), "trainer.limit_val_batches",
                   "beside overfit_batches");
    options.limit_train_batches = options.limit_val_batches = options.overfit_batches;
  }
  if (!options.min_epochs && options.min_steps) options.min_epochs = 1;
  return options;
}

int64_t limited_batches(const BatchCount& limit, int64_t total, const std::string& option) {
  const int64_t batches = std::min(total, limit.of(total));
  if (batches == 0 && total > 0 && limit.value() > 0) {
    throw OptionError(
        "trainer." + option,
        fmt::format(
            "leaves none of the {} batches at {}. Raise it, or give a whole number of batches.",
            total, limit.value()));
  }
  return batches;
}

}  // namespace detail
}  // namespace fulmen
