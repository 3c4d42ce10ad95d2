#pragma once

#include <fulmen/trainer/run/run.h>

namespace fulmen::detail {

/// A `Trainer::predict` that stays open, and is given its batches. It is for one thread at a time.
class PredictionSession {
 public:
  /// The module and the data must outlive it.
  PredictionSession(const TrainerOptions& options, Module& module, DataModule& data,
                    const RunOptions& call, FoundCheckpoint checkpoint);
  PredictionSession(const PredictionSession&) = delete;
  PredictionSession& operator=(const PredictionSession&) = delete;
  ~PredictionSession();

  /// The result is on the CPU. A batch that fails does not end the session.
  Batch predict(const Batch& batch);
  State weights() const { return run_.context.weights(); }

 private:
  std::unique_ptr<TrainerParts> parts_;
  Run run_;
  int64_t batches_ = 0;
};

}  // namespace fulmen::detail
