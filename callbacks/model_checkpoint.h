#pragma once

#include <fulmen/callbacks/kept_checkpoints.h>
#include <fulmen/trainer/callback.h>

#include <set>

namespace fulmen {

struct ModelCheckpointOptions {
  std::optional<std::filesystem::path> dirpath;
  std::string filename = "{epoch}-{step}";
  std::optional<std::string> monitor;
  bool verbose = false;
  bool save_last = false;
  int64_t save_top_k = 1;
  bool save_on_exception = false;
  bool save_weights_only = false;
  std::optional<std::string> mode;
  bool auto_insert_metric_name = true;
  std::optional<int64_t> every_n_train_steps;
  std::optional<Duration> train_time_interval;
  std::optional<int64_t> every_n_epochs;
  std::optional<bool> save_on_train_epoch_end;
  bool enable_version_counter = true;

  void describe(Schema& schema);
};

/// Lightning's: keeps the best or the newest checkpoints. The run's own
/// `checkpoints/last.safetensors` is written with or without this callback.
class ModelCheckpoint : public Callback {
 public:
  using Options = ModelCheckpointOptions;
  explicit ModelCheckpoint(const Options& options = {});

  /// The best checkpoint so far, or the newest when nothing is monitored.
  std::optional<std::filesystem::path> best_model_path() const;
  std::optional<double> best_model_score() const;

  Role role() const override { return Role::checkpoint; }
  void setup(Context& context, Stage stage) override;
  void on_fit_start(Context& context) override;
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;
  void on_validation_start(Context& context) override;
  void on_validation_end(Context& context) override;
  void on_train_epoch_end(Context& context) override;
  void on_train_end(Context& context) override;
  void on_fit_end(Context& context) override;
  void on_exception(Context& context, const std::exception& error) override;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  bool is_active(const Context& context) const;
  bool is_epoch_to_save(const Context& context) const;
  size_t count_current_metrics(const Context& context) const;
  void note_if_logged_in_training(Context& context, const std::string& monitor);
  /// An interval has run out. The save is due until the monitored metric has measured the weights.
  void trigger(Context& context, bool more_will_be_logged);
  void save_if_measured(Context& context, bool more_will_be_logged);
  void keep(Context& context, double score);
  void save_last(Context& context);
  std::filesystem::path free_path(const Context& context, const std::string& name,
                                  const std::filesystem::path& replaced);
  std::string file_name(const Context& context) const;
  void check_file_name(const Context& context) const;

  Options options_;
  std::string mode_;
  /// The monitored one, and those in the file name.
  std::set<std::string> metric_names_;
  std::filesystem::path folder_;
  detail::KeptCheckpoints kept_;
  /// Of `save_last`, once it has been chosen.
  std::filesystem::path last_path_;
  std::optional<int64_t> last_step_saved_;
  bool has_validated_ = false;
  bool is_due_ = false;
  bool had_metrics_before_validation_ = false;
  bool has_noted_training_metric_ = false;
  /// The name that last needed a version, and that version.
  std::pair<std::string, int> last_version_;
  std::chrono::steady_clock::time_point last_timed_save_;
};

}  // namespace fulmen
