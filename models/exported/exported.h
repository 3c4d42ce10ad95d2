#pragma once

#include <fulmen/data/fixed_options.h>
#include <fulmen/models/exported/generation_options.h>
#include <fulmen/models/exported/pretrained_base.h>
#include <fulmen/precision/frozen_casts.h>
#include <fulmen/trainer/metric_set.h>

namespace fulmen {

namespace detail {
class DataAgreement;
class Generator;
class Network;
}  // namespace detail

struct ExportedOptions {
  std::filesystem::path path;
  /// The batch's name for an argument of the graph, where the two differ.
  std::map<std::string, std::string> inputs;
  MetricSetOptions scores;
  /// What the metrics compare: a result of the graph, and a tensor of the batch.
  std::optional<std::string> metric_output;
  std::optional<std::string> metric_target;
  /// The data's name for each of a classifier's outputs. By default, those in the archive.
  std::vector<std::string> classes;
  bool allow_baked_mode = false;
  bool divide_by_full_window = false;
  bool packing = true;
  bool allow_other_tokenizer = false;
  GenerationOptions generation;

  void describe(Schema& schema);
};

/// Trains a model from `torch.export.save` or from Python's `fulmen.export`. The graph takes the
/// batch's tensors by name, and returns the loss or a dict with "loss". Logs `train_loss`,
/// `val_loss` and `test_loss`, or else what a LightningModule logs.
class Exported : public Module, public detail::HasFixedOptions, public detail::HasAutocastWeights {
 public:
  using Options = ExportedOptions;
  explicit Exported(const Options& options);

  void configure_for_data(const DataInfo& info) override;
  void setup(Context& context, Stage stage) override;
  Loss training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t index) override;
  void test_step(const Batch& batch, int64_t index) override;
  Batch predict_step(const Batch& batch, int64_t index) override;
  bool reads_last_gradients() const override { return false; }
  Optimizers configure_optimizers() override;
  std::vector<ParameterGroup> parameter_groups() override;
  void on_train_start(Context& context) override;
  void teardown(Context& /*context*/, Stage /*stage*/) override;
  std::vector<at::Tensor> autocast_weights() const override;
  std::vector<detail::FixedOption> fixed_options() const override;

  const std::filesystem::path& path() const { return options_.path; }
  const detail::PretrainedBase& pretrained_base() const;
  /// What each output of a classifier means. Empty if only the data can tell.
  const std::vector<std::string>& classes() const;

 private:
  /// Runs the stage's graph and logs its results. The loss is undefined if there is none.
  Loss run_step(Stage stage, const Batch& given, const std::string& split);
  /// Empty unless the batch is to be packed.
  Batch packed(Stage stage, const Batch& batch) const;
  double weight_of_loss(Stage stage, const Batch& batch, std::vector<at::Tensor> terms) const;
  void log_as_in_python(Stage stage, const Batch& results);
  void log_metrics(Stage stage, Batch results, const Batch& batch, const std::string& split);
  void prepare_generation(Context& context, Stage stage);
  void check_mode(const Context& context, bool is_training) const;
  void check_last_batch(Stage stage, const DataLoader& loader, const Context& context) const;

  Options options_;
  MetricSet metrics_;
  std::shared_ptr<detail::Network> network_;
  std::shared_ptr<const detail::DataAgreement> agreement_;
  /// Set if prediction is to write text.
  std::shared_ptr<detail::Generator> generator_;
  /// Unset for running text.
  std::optional<std::vector<int64_t>> answer_end_;
  bool weighs_tokens_ = false;
  bool has_classes_ = false;
  /// Known from `setup` on, so that a step can also be called without a Trainer.
  bool has_trainer_ = false;
};

}  // namespace fulmen
