#pragma once

#include <fulmen/trainer/context.h>
#include <fulmen/trainer/loops/optimization.h>

namespace fulmen::detail {

class Fit;
class Run;

/// The Context that hooks get. It passes each call on to the part of the run that it is about.
class RunContext final : public Context {
 public:
  explicit RunContext(Run& run) : run_(run) {}

  Module& module() const override;
  DataModule& data() const override;
  const TrainerOptions& options() const override;
  Stage stage() const override;
  bool sanity_checking() const override;
  bool has_validation() const override;
  bool validation_is_due() const override;
  c10::Device device() const override;
  int64_t global_rank() const override;
  int64_t world_size() const override;
  at::Tensor all_reduce(const at::Tensor& value, Reduce reduce) override;
  at::Tensor all_gather(const at::Tensor& rows) override;
  int64_t current_epoch() const override;
  int64_t global_step() const override;
  int64_t skipped_steps() const override;
  std::optional<int64_t> planned_steps() const override;
  int64_t num_batches() const override;
  int64_t accumulate_grad_batches() const override;
  bool is_last_batch() const override;
  size_t dataloader_idx() const override;
  double loss_scale() const override;
  size_t optimizer_count() const override;
  std::string optimizer_name(size_t optimizer) const override;
  int64_t applied_steps(size_t optimizer) const override;
  std::vector<GroupSettings> group_settings(size_t optimizer) const override;
  double gradient_clip_val(size_t optimizer) const override;
  void hold_learning_rate(size_t optimizer, size_t group, std::optional<double> rate) override;
  void add_group(const std::string& name, std::vector<at::Tensor> parameters) override;
  void schedule_accumulation(const std::map<int64_t, int64_t>& batches_from_epoch) override;
  State weights() const override;
  void set_weights(const State& weights) override;
  bool forward_training_data() override;
  using Context::log;
  void log(const std::string& name, std::shared_ptr<const Metric> metric, const at::Tensor& preds,
           const at::Tensor& target, const LogOptions& options) override;
  void log_row(Metrics row, int64_t step) override;
  void log_histogram(const std::string& name, const at::Tensor& values) override;
  const Metrics& metrics() const override;
  Metrics progress_bar_metrics() const override;
  std::optional<Measurement> measurement(const std::string& name) const override;
  void without_sync(const std::function<void()>& look) const override;
  void later(std::function<void()> work) override;
  void request_stop() override;
  const std::filesystem::path& run_dir() override;
  const std::optional<std::filesystem::path>& ckpt_path() const override;
  void save_checkpoint(const std::filesystem::path& path, bool weights_only) override;
  State snapshot() override;
  Batch predict(const Batch& batch) override;

  /// Null ends the fit. Hooks may still ask about it in `teardown`.
  void set_fit(Fit* fit);
  // What `setup` has asked for.
  const std::map<int64_t, int64_t>& scheduled_accumulation() const { return accumulation_; }
  const std::vector<NamedGroup>& named_groups() const { return named_groups_; }

 private:
  struct Outline {
    bool has_validation = false;
    std::optional<int64_t> planned_steps;
    int64_t train_batches = 0;
  };

  Outline outline() const;
  void record(const std::string& name, double value, const at::Tensor& tensor,
              const LogOptions& options) override;
  /// For a hook that asks sooner than the loop would.
  Run& up_to_date() const;

  Run& run_;
  Fit* fit_ = nullptr;
  Outline finished_fit_;
  std::map<int64_t, int64_t> accumulation_;
  std::vector<NamedGroup> named_groups_;
  mutable bool syncs_ = true;
};

}  // namespace fulmen::detail
