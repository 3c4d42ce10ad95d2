#pragma once

#include <fulmen/trainer/callback.h>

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
  std::string mode = "min";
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
  void on_validation_end(Context& context) override;
  void on_train_epoch_end(Context& context) override;
  void on_train_end(Context& context) override;
  void on_exception(Context& context, const std::exception& error) override;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  struct Kept {
    std::filesystem::path path;
    double score;
  };

  bool is_active(const Context& context) const;
  bool saves_at_epoch_end(const Context& context) const;
  bool is_epoch_to_save(const Context& context) const;
  void save(Context& context);
  void keep_if_good(Context& context, double score);
  void save_last(Context& context) const;
  std::filesystem::path free_path(const Context& context,
                                  const std::filesystem::path& replaced) const;

  Options options_;
  std::filesystem::path folder_;
  /// Best first.
  std::vector<Kept> kept_;
  std::optional<int64_t> last_step_saved_;
  bool has_validated_ = false;
  bool waiting_for_validation_ = false;
  std::chrono::steady_clock::time_point last_timed_save_;
};

}  // namespace fulmen
