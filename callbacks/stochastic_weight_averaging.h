#pragma once

#include <fulmen/callbacks/weight_average.h>
#include <fulmen/trainer/callback.h>

namespace fulmen {

struct StochasticWeightAveragingOptions {
  std::vector<double> swa_lrs;
  /// An epoch, counted from 1, or a fraction of `max_epochs`.
  BatchCount swa_epoch_start = 0.8;
  int64_t annealing_epochs = 10;
  std::string annealing_strategy = "cos";
  std::optional<std::string> device = "cpu";

  void describe(Schema& schema);
};

/// From `swa_epoch_start` on, moves the learning rate to `swa_lrs`, and averages the weights that
/// each epoch starts with. After the last epoch the module gets the average, and its batch norms
/// get statistics to match.
class StochasticWeightAveraging : public Callback {
 public:
  using Options = StochasticWeightAveragingOptions;
  explicit StochasticWeightAveraging(const Options& options);

  void setup(Context& context, Stage stage) override;
  void on_fit_start(Context& context) override;
  void on_train_epoch_start(Context& context) override;
  void on_train_end(Context& context) override;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  void anneal(Context& context, int64_t epochs);

  Options options_;
  detail::WeightAverage average_;
  /// Each group's rate when averaging began, and the epoch in which it did.
  std::vector<double> first_rates_;
  int64_t first_epoch_ = 0;
  int64_t applied_at_update_ = -1;
};

}  // namespace fulmen
