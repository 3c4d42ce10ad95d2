#pragma once

#include <fulmen/data/data_loader.h>

namespace fulmen {

namespace detail {
class FitPlan;
}

/// The Trainer call that is running.
enum class Stage : uint8_t { fit, validate, test, predict };

/// What a data module knows of its samples, for a model to size itself and for results to be named.
struct DataInfo {
  /// Of one sample's "x". Empty if it is not known.
  std::vector<int64_t> input_shape;
  /// By label. Empty if the target is no class.
  std::vector<std::string> classes;
  /// What each class's samples weigh in the training loss. Empty if they weigh the same.
  std::vector<double> class_weights;
  /// The target is one real number, which is `y * target_std + target_mean`.
  bool is_regression = false;
  double target_mean = 0;
  double target_std = 1;
  /// Samples differ in how many of their tokens have a label, and each such token weighs the same.
  bool weighs_tokens = false;
  /// Of two classes, the one that the metrics of a config score.
  int64_t positive_class = 1;
  /// Where the order of the numbers in "x" is arbitrary: each one's rank in an order that is not.
  /// A model that deals out its first weights by these does not depend on the order of columns.
  std::vector<int64_t> input_ranks;
  /// "x" holds tokens, and "y" the token that follows each.
  bool has_next_tokens = false;
};

/// The data for each stage. Override the loaders that you have.
class DataModule : public Stateful {
 public:
  /// Called first in each Trainer call: the place to read files.
  virtual void setup(Stage /*stage*/) {}
  virtual void teardown(Stage /*stage*/) {}

  virtual std::optional<DataLoader> train_dataloader() { return std::nullopt; }
  virtual std::optional<DataLoader> val_dataloader() { return std::nullopt; }
  virtual std::optional<DataLoader> test_dataloader() { return std::nullopt; }
  virtual std::optional<DataLoader> predict_dataloader() { return std::nullopt; }

  // Override these instead to evaluate on several sets. What is logged for the nth is then named
  // as in Lightning: `val_loss/dataloader_idx_n`.
  virtual std::vector<DataLoader> val_dataloaders() { return listed(val_dataloader()); }
  virtual std::vector<DataLoader> test_dataloaders() { return listed(test_dataloader()); }

  /// The epoch that loaders are being made for, under `reload_dataloaders_every_n_epochs`.
  int64_t loader_epoch() const { return loader_epoch_; }

  /// Called after `setup`. If you override it, a checkpoint's state is loaded in between.
  virtual DataInfo data_info();
  /// If there is one, `fulmen predict` writes a table, with `name_of_sample` in this column.
  virtual std::string sample_name_column() const { return ""; }
  /// What predictions call the sample of this number in `predict_dataloader`, such as its file.
  virtual std::string name_of_sample(int64_t index) const { return std::to_string(index); }

  /// A result of `predict_step` as text for people, if it has such a form.
  virtual std::optional<std::string> render(const Batch& /*prediction*/) const { return {}; }

 private:
  friend class detail::FitPlan;
  static std::vector<DataLoader> listed(const std::optional<DataLoader>& loader) {
    return loader ? std::vector<DataLoader>(1, *loader) : std::vector<DataLoader>();
  }

  int64_t loader_epoch_ = 0;
};

}  // namespace fulmen
