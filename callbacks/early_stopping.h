#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct EarlyStoppingOptions {
  std::string monitor;
  double min_delta = 0;
  int64_t patience = 3;
  bool verbose = false;
  std::optional<std::string> mode;
  bool strict = true;
  bool check_finite = true;
  std::optional<double> stopping_threshold;
  std::optional<double> divergence_threshold;
  std::optional<bool> check_on_train_epoch_end;

  void describe(Schema& schema);
};

/// Lightning's: stops the fit when a metric stops improving.
class EarlyStopping : public Callback {
 public:
  using Options = EarlyStoppingOptions;
  explicit EarlyStopping(const Options& options);

  Role role() const override { return Role::monitor; }
  void setup(Context& context, Stage stage) override;
  void on_fit_start(Context& context) override;
  void on_train_epoch_end(Context& context) override;
  void on_validation_end(Context& context) override;
  void on_train_end(Context& context) override;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  struct Reading {
    double value;
    int64_t checks_without_gain;
  };

  bool checks_at_epoch_end(const Context& context) const;
  void check(Context& context);
  bool beats(double a, double b) const;
  double best() const;
  void count(double value);
  std::optional<std::string> reason_to_stop(const Reading& reading) const;
  void stop_if_due(Context& context, const Reading& reading);

  Options options_;
  std::string mode_;
  std::optional<double> best_;
  int64_t checks_without_gain_ = 0;
  /// `Measurement::batches` at the latest check, so that no measurement is counted twice.
  std::optional<int64_t> checked_batches_;
  bool has_validated_ = false;
  /// What the latest request to stop was based on.
  std::optional<Reading> stop_;
};

}  // namespace fulmen
