#pragma once

#include <fulmen/core/error.h>
#include <fulmen/trainer/callback.h>

#include <deque>

namespace fulmen {

struct SpikeDetectionOptions {
  std::string mode = "min";
  int64_t window = 10;
  int64_t warmup = 1;
  std::optional<double> atol;
  std::optional<double> rtol = 2.0;
  std::optional<std::filesystem::path> exclude_batches_path;
  bool finite_only = true;

  void describe(Schema& schema);
};

class TrainingSpikeException : public Error {
 public:
  using Error::Error;
};

/// Ends the run, with a TrainingSpikeException, when a batch's loss on any rank is far worse than
/// the mean of the latest ones. The numbers of that batch and the one before go into a JSON file.
class SpikeDetection : public Callback {
 public:
  using Options = SpikeDetectionOptions;
  explicit SpikeDetection(const Options& options = {});

  void setup(Context& /*context*/, Stage /*stage*/) override { losses_.clear(); }
  void on_fit_start(Context& context) override;
  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t index) override;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  double mean() const;
  /// The flag stays on the loss's device, so that the host need not wait for it.
  at::Tensor is_spike(const at::Tensor& loss) const;
  [[noreturn]] void end_run(Context& context, int64_t index, const std::string& finding) const;

  Options options_;
  std::deque<double> losses_;
};

}  // namespace fulmen
