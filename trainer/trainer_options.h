#pragma once

#include <fulmen/core/schema.h>
#include <fulmen/distributed/strategy_options.h>
#include <fulmen/plugins/amp_options.h>
#include <fulmen/trainer/devices.h>

#include <memory>
#include <variant>

namespace fulmen {

class Callback;
class Logger;
class PrecisionPlugin;

/// Whether to choose deterministic algorithms. An operation that has none warns, or fails if
/// strict.
enum class Determinism : uint8_t { off, warn, strict };

/// Lightning's Trainer arguments, with its meanings and defaults.
struct TrainerOptions {
  std::string precision = "32-true";
  AmpOptions amp;

  /// "auto", "cpu", "gpu" or "cuda".
  std::string accelerator = "auto";
  Devices devices;
  /// Unset, it is that of the job.
  std::optional<int64_t> num_nodes;
  StrategyOptions strategy;
  /// "auto", "aten" or "cuda".
  std::string update_kernels = "auto";
  /// Has cuDNN time its algorithms, and keep the fastest.
  std::optional<bool> benchmark;
  bool sync_batchnorm = false;
  /// On several ranks, it must be true.
  bool use_distributed_sampler = true;

  std::optional<int64_t> max_epochs;
  std::optional<int64_t> min_epochs;
  int64_t max_steps = -1;
  std::optional<int64_t> min_steps;
  std::optional<Duration> max_time;

  int64_t accumulate_grad_batches = 1;
  std::optional<double> gradient_clip_val;
  std::string gradient_clip_algorithm = "norm";
  double gradient_clip_norm_type = 2;

  BatchCount limit_train_batches = 1.0;
  BatchCount limit_val_batches = 1.0;
  BatchCount limit_test_batches = 1.0;
  BatchCount limit_predict_batches = 1.0;
  std::variant<BatchCount, Duration> val_check_interval = BatchCount(1.0);
  std::optional<int64_t> check_val_every_n_epoch = 1;
  int64_t num_sanity_val_steps = 2;
  int64_t log_every_n_steps = 50;

  int64_t fast_dev_run = 0;
  BatchCount overfit_batches = 0.0;
  Determinism deterministic = Determinism::off;
  bool detect_anomaly = false;
  /// "simple" or "trace".
  std::optional<std::string> profiler;

  bool enable_checkpointing = true;
  /// 0 writes `last.safetensors` only at the end, and on a signal.
  int64_t save_last_every_n_epochs = 1;
  bool enable_progress_bar = true;
  bool enable_model_summary = true;
  std::filesystem::path default_root_dir = ".";

  /// Whether to write `metrics.csv`.
  bool logger = true;
  /// Loggers besides that one.
  std::vector<std::shared_ptr<Logger>> loggers;
  std::vector<std::shared_ptr<Callback>> callbacks;
  /// One plugin at most, in place of `precision` and `amp`.
  std::vector<std::shared_ptr<PrecisionPlugin>> plugins;

  /// False leaves the process's signal handlers alone, for a host program that has its own.
  bool handle_signals = true;
  int64_t reload_dataloaders_every_n_epochs = 0;
  /// False leaves frozen weights out of checkpoints, which then need the base that was trained.
  bool save_frozen_weights = true;
  /// False leaves the forward and backward passes to LibTorch's own CPU kernels.
  bool fast_kernels = true;
  /// False trains alone in a process that SLURM or torchrun has started as one of several.
  bool join_job = true;

  /// Lists the plain values: not `amp`, which is a section of its own, nor `logger` and the lists.
  void describe(Schema& schema);
};

namespace detail {

template <>
struct Codec<Determinism> {
  static std::string name();
  static Determinism read(const Node& node);
  static Node write(Determinism value);
};

template <>
struct Codec<std::variant<BatchCount, Duration>> {
  static std::string name();
  static std::variant<BatchCount, Duration> read(const Node& node);
  static Node write(const std::variant<BatchCount, Duration>& value);
};

/// Checks the options against each other, and spells out what `fast_dev_run` and `overfit_batches`
/// stand for.
TrainerOptions in_effect(TrainerOptions options);

/// The batches that a `limit_*_batches` option leaves of `total`.
int64_t limited_batches(const BatchCount& limit, int64_t total, const std::string& option);

}  // namespace detail
}  // namespace fulmen
