#pragma once

#include <fulmen/data/data_loader.h>

namespace fulmen {

/// The Trainer call that is running.
enum class Stage : uint8_t { fit, validate, test, predict };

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

  /// A result of `predict_step` as text for people, if it has such a form.
  virtual std::optional<std::string> render(const Batch& /*prediction*/) const { return {}; }
};

namespace detail {

/// Evaluation sees every sample, in order.
inline DataLoaderOptions for_evaluation(DataLoaderOptions options) {
  options.shuffle = false;
  options.drop_last = false;
  return options;
}

}  // namespace detail
}  // namespace fulmen
