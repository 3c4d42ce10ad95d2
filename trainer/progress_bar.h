#pragma once

#include <fulmen/backend/device/transfer.h>
#include <fulmen/trainer/callback.h>

namespace fulmen {

struct ProgressBarOptions {
  int64_t refresh_rate = 1;

  void describe(Schema& schema);
};

/// Shows the rate, the time left, the loss, the loss scale and skipped steps on stderr: as a bar
/// on a terminal, and as a line every few seconds elsewhere.
class ProgressBar : public Callback {
 public:
  using Options = ProgressBarOptions;
  explicit ProgressBar(const Options& options = {});

  Role role() const override { return Role::progress_bar; }

  void on_train_start(Context& context) override;
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;
  void on_validation_batch_end(Context& context, const Batch& batch, int64_t index) override;
  void on_validation_end(Context& context) override;
  void on_test_batch_end(Context& context, const Batch& batch, int64_t index) override;
  void on_predict_batch_end(Context& context, const Batch& prediction, const Batch& batch,
                            int64_t index) override;
  void on_train_end(Context& context) override;
  void setup(Context& context, Stage stage) override;
  void teardown(Context& context, Stage stage) override;

 private:
  using Clock = std::chrono::steady_clock;

  bool is_due(int64_t index) const;
  void show(const std::string& line, bool to_keep);
  void show_evaluation(const Context& context, std::string_view activity, int64_t index);
  std::string training_line(const Context& context) const;
  void show_training(const Context& context);

  Options options_;
  bool on_terminal_;
  Clock::time_point started_;
  Clock::time_point last_shown_;
  Clock::time_point last_kept_;
  int64_t first_step_ = 0;
  int64_t epoch_ = 0;
  int64_t batches_done_ = 0;
  at::Tensor loss_;
  /// The loss for the next line, on its way from a GPU.
  detail::Readback coming_loss_;
};

}  // namespace fulmen
