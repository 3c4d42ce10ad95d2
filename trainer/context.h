#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/metrics/metric.h>
#include <fulmen/optim/parameter_group.h>
#include <fulmen/trainer/metrics.h>
#include <fulmen/trainer/trainer_options.h>

namespace fulmen {

class Module;
namespace detail {
class RunContext;
}

/// What a hook may see of the run and do to it. On purpose, nothing here leads to an optimizer or
/// to the precision plugin: a hook cannot step.
class Context {
 public:
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  virtual Module& module() const = 0;
  virtual DataModule& data() const = 0;
  /// The options in effect, after `fast_dev_run` and `overfit_batches` have had their say.
  virtual const TrainerOptions& options() const = 0;
  virtual Stage stage() const = 0;
  virtual bool sanity_checking() const = 0;
  /// Whether this fit validates at all.
  virtual bool has_validation() const = 0;
  /// In `on_train_batch_end`: whether a validation follows this batch.
  virtual bool validation_is_due() const = 0;

  /// Where the module and its batches are, from the end of `setup` on.
  virtual c10::Device device() const = 0;
  virtual int64_t global_rank() const = 0;
  virtual int64_t world_size() const = 0;
  /// Only this rank should write files.
  bool is_global_zero() const { return global_rank() == 0; }
  // Every rank must make these calls alike. So keep them out of the steps and the backward hooks,
  // which a rank without samples does not run.
  /// Over the ranks' tensors of one shape, value by value.
  virtual at::Tensor all_reduce(const at::Tensor& value, Reduce reduce) = 0;
  /// The rows of all ranks, in the order of the ranks. Their numbers may differ.
  virtual at::Tensor all_gather(const at::Tensor& rows) = 0;

  virtual int64_t current_epoch() const = 0;
  /// Windows so far, skipped or not.
  virtual int64_t global_step() const = 0;
  /// Those of them in which a step was skipped.
  virtual int64_t skipped_steps() const = 0;
  /// The `global_step` at which this fit is planned to end, if it has a limit.
  virtual std::optional<int64_t> planned_steps() const = 0;
  /// Batches in an epoch of the loop that is running, or -1 for a stream that does not know.
  virtual int64_t num_batches() const = 0;
  /// The batches in a whole window of this epoch. 1 outside a fit's loop.
  virtual int64_t accumulate_grad_batches() const = 0;
  /// From `on_train_batch_end` on: whether that batch was the epoch's last.
  virtual bool is_last_batch() const = 0;
  /// Which of the validation or test loaders the batch is from, counted from 0.
  virtual size_t dataloader_idx() const = 0;

  virtual double loss_scale() const = 0;

  /// 0 outside `fit`. The functions below take a number under this one.
  virtual size_t optimizer_count() const = 0;
  virtual std::string optimizer_name(size_t optimizer) const = 0;
  virtual int64_t applied_steps(size_t optimizer) const = 0;
  virtual std::vector<GroupSettings> group_settings(size_t optimizer) const = 0;
  /// The optimizer's own threshold, or else the trainer's. 0 for no clip.
  virtual double gradient_clip_val(size_t optimizer) const = 0;
  /// Keeps a group at this rate, whatever its schedule says, until it is called without one.
  /// Checkpoints hold the rate, for a run that still has the caller's class.
  virtual void hold_learning_rate(size_t optimizer, size_t group, std::optional<double> rate) = 0;

  // Only in `setup`, which comes before the optimizers are built.
  /// Moves these parameters out of each group, into one of this name and with the same options and
  /// schedule. Those that no optimizer has are given to the first.
  virtual void add_group(const std::string& name, std::vector<at::Tensor> parameters) = 0;
  /// The batches in a window from each of these epochs on; before the first of them, 1.
  virtual void schedule_accumulation(const std::map<int64_t, int64_t>& batches_from_epoch) = 0;

  /// Parameters and buffers by name, not copied: the float32 masters, where there are masters.
  /// Call it on every rank, since under `zero` they hold the masters between them.
  virtual State weights() const = 0;
  /// Overwrites those that are named, masters and all.
  virtual void set_weights(const State& weights) = 0;
  /// Runs `training_step` on an epoch's batches, with no backward pass, hooks or logs, as for batch
  /// norm's statistics. A batch that makes a buffer non-finite is undone. False for a ManualModule,
  /// which has no such step, and for a stream, which cannot be read twice.
  virtual bool forward_training_data() = 0;

  void log(const std::string& name, double value, const LogOptions& options = {}) {
    record(name, value, {}, options);
  }
  void log(const std::string& name, const at::Tensor& value, const LogOptions& options = {});
  /// Adds a batch to the metric of this name, which is logged when the epoch ends.
  template <std::derived_from<Metric> T>
  void log(const std::string& name, const T& metric, const at::Tensor& preds,
           const at::Tensor& target, const LogOptions& options = {}) {
    log(name, std::make_shared<const T>(metric), preds, target, options);
  }
  virtual void log(const std::string& name, std::shared_ptr<const Metric> metric,
                   const at::Tensor& preds, const at::Tensor& target,
                   const LogOptions& options) = 0;
  /// Gives the loggers a row as it stands: rank 0's, and not for `metrics()` or checkpoints.
  virtual void log_row(Metrics row, int64_t step) = 0;
  /// Gives the loggers that keep histograms one of these values: rank 0's, at the present step.
  virtual void log_histogram(const std::string& name, const at::Tensor& values) = 0;
  /// The latest value of everything logged so far, reduced over the ranks. What was logged in the
  /// batch or the hook that is still running shows this rank's own value.
  virtual const Metrics& metrics() const = 0;
  /// Those of them that were logged with `prog_bar`.
  virtual Metrics progress_bar_metrics() const = 0;
  /// One of them, with when it was measured. Base a decision on this: `metrics()` also holds values
  /// that you have acted on already, or that earlier weights scored.
  virtual std::optional<Measurement> measurement(const std::string& name) const = 0;
  /// While `look` runs, the metrics, the loss scale and the counts of steps are those that are
  /// known already. Reading them does not wait for a GPU, so they may be a step behind.
  virtual void without_sync(const std::function<void()>& look) const = 0;
  /// Calls `work` once the steps so far are known, and without making a GPU wait: on a CPU at once,
  /// and on a GPU when the next backward pass is queued. That is always before the next step, a
  /// validation or a checkpoint. The ranks may reach it at different times.
  virtual void later(std::function<void()> work) = 0;
  /// The same, with a copy on the CPU of the values as they are now.
  void read_later(const at::Tensor& values, std::function<void(const at::Tensor&)> use);

  /// Ends the fit once the window is complete and `min_epochs` and `min_steps` are met.
  virtual void request_stop() = 0;
  /// This run's `version_N` folder. It is created when first needed.
  virtual const std::filesystem::path& run_dir() = 0;
  /// The checkpoint that this call has loaded, if any. Do not remove it.
  virtual const std::optional<std::filesystem::path>& ckpt_path() const = 0;
  /// Asked for in the middle of a training batch or a validation, the whole state is written at its
  /// end. After a failure, only the weights are written, and never over another file.
  /// Call it on every rank; rank 0 writes.
  virtual void save_checkpoint(const std::filesystem::path& path, bool weights_only) = 0;
  /// A copy, on the CPU, of what a checkpoint holds for prediction. A `Predictor` takes it, on any
  /// thread, while training goes on. Call it on every rank.
  virtual State snapshot() = 0;
  /// Runs `predict_step` as `Trainer::predict` would, without its hooks.
  virtual Batch predict(const Batch& batch) = 0;

 private:
  // No one else may derive, so that calls can be added.
  friend class detail::RunContext;
  Context() = default;

  /// The value is in `tensor`, if that is defined.
  virtual void record(const std::string& name, double value, const at::Tensor& tensor,
                      const LogOptions& options) = 0;
};

}  // namespace fulmen
