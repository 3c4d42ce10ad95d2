#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct GradientAccumulationSchedulerOptions {
  std::map<int64_t, int64_t> scheduling;

  void describe(Schema& schema);
};

/// Changes the number of batches in a window from epoch to epoch. The progress bar, and a schedule
/// that takes its length from the run, count with it.
class GradientAccumulationScheduler : public Callback {
 public:
  using Options = GradientAccumulationSchedulerOptions;
  explicit GradientAccumulationScheduler(const Options& options);

  void setup(Context& context, Stage stage) override;

 private:
  Options options_;
};

}  // namespace fulmen
