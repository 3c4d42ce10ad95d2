#pragma once

#include <fulmen/callbacks/weight_average.h>
#include <fulmen/trainer/callback.h>

namespace fulmen {

struct EMAWeightAveragingOptions {
  std::optional<std::string> device;
  bool use_buffers = true;
  double decay = 0.999;
  int64_t update_every_n_steps = 1;
  std::optional<int64_t> update_starting_at_step;
  std::optional<int64_t> update_starting_at_epoch;

  void describe(Schema& schema);
};

/// Keeps an exponential moving average of the weights. From its first update on, validation runs on
/// the average and checkpoints offer it; when training ends, the module gets it.
class EMAWeightAveraging : public Callback {
 public:
  using Options = EMAWeightAveragingOptions;
  explicit EMAWeightAveraging(const Options& options = {});

  void setup(Context& context, Stage stage) override;
  void on_fit_start(Context& context) override { average_.complete(context); }
  void on_train_epoch_start(Context& context) override;
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;
  void on_train_epoch_end(Context& context) override;
  void on_train_end(Context& context) override;
  void on_validation_epoch_start(Context& context) override;
  void on_validation_epoch_end(Context& context) override;
  void after_evaluation(Context& context) override;
  void on_exception(Context& context, const std::exception& error) override;

  State weights_to_save() const override;
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  std::function<void()> prepare_update(const Context& context);
  void update_if_owed(const Context& context);

  Options options_;
  detail::WeightAverage average_;
  bool is_training_ = false;
  int64_t step_before_batch_ = 0;
  int64_t skipped_before_batch_ = 0;
  int64_t applied_before_epoch_ = 0;
  /// Whether a validation has run since the last batch. A checkpoint is then ranked by its score,
  /// so the update at the epoch's end is owed until the checkpoints are written.
  bool is_validated_ = false;
  bool owes_update_ = false;
  /// The module's own weights, kept here while it is validated with the average.
  State trained_weights_;
  /// Its buffers at the end of that validation, to see which of them later hooks change.
  State validated_buffers_;
};

}  // namespace fulmen
