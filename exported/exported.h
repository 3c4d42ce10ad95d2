#pragma once

#include <fulmen/data/fixed_options.h>
#include <fulmen/trainer/metric_set.h>

namespace fulmen {

namespace detail {
class Network;
}

struct ExportedOptions {
  std::filesystem::path path;
  /// The batch's name for an argument of the graph, where the two differ.
  std::map<std::string, std::string> inputs;
  MetricSetOptions scores;
  /// What the metrics compare: a result of the graph, and a tensor of the batch.
  std::optional<std::string> metric_output;
  std::optional<std::string> metric_target;

  void describe(Schema& schema);
};

/// Trains a model from `torch.export.save` or from Python's `fulmen.export`. The graph takes the
/// batch's tensors by name, and returns the loss or a dict with "loss". Logs `train_loss`,
/// `val_loss` and `test_loss`, or else what a LightningModule logs.
class Exported : public Module, public detail::HasFixedOptions {
 public:
  using Options = ExportedOptions;
  explicit Exported(const Options& options);

  void configure_for_data(const DataInfo& info) override;
  Loss training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t index) override;
  void test_step(const Batch& batch, int64_t index) override;
  Batch predict_step(const Batch& batch, int64_t index) override;
  bool reads_last_gradients() const override { return false; }
  Optimizers configure_optimizers() override;
  std::vector<ParameterGroup> parameter_groups() override;
  void on_train_start(Context& context) override;
  std::vector<detail::FixedOption> fixed_options() const override;

  const std::filesystem::path& path() const { return options_.path; }

 private:
  /// Runs the stage's graph and logs its results. Returns the loss, if there is one.
  at::Tensor run_step(Stage stage, const Batch& batch, const std::string& split);
  void log_metrics(const Batch& results, const Batch& batch, const std::string& split);
  void check_last_batch(Stage stage, const DataLoader& loader, const Context& context) const;

  Options options_;
  MetricSet metrics_;
  std::shared_ptr<detail::Network> network_;
  bool weighs_tokens_ = false;
};

}  // namespace fulmen
