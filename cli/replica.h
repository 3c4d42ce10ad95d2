#pragma once

#include <fulmen/cli/saved_model.h>
#include <fulmen/data/tables/model_output.h>
#include <fulmen/trainer/run/prediction_session.h>

#include <set>

namespace fulmen::detail {

/// A saved model, built and ready for one thread at a time.
class Replica {
 public:
  /// Number 0 draws the random numbers that `fulmen predict` would.
  Replica(const SavedModel& saved, uint64_t number);

  DataModule& data() const { return *data_; }
  /// By name, and exact where the module holds them rounded.
  State parameter_values() const;
  std::vector<at::Tensor> parameters() const { return module_->parameters(); }
  /// Takes another replica's parameters, and frees its own.
  void share(const std::vector<at::Tensor>& parameters) const;

  /// With a standardized target in its own units.
  Batch predict(const Batch& batch) { return in_units_of_target(session_->predict(batch), info_); }
  /// Adds one for each sample of the batch.
  void add_predictions(const Batch& batch, std::vector<Prediction>& predictions);

 private:
  void add_unseen(const Batch& batch, std::span<Prediction> own);
  void add_target(const std::string& output, const at::Tensor& values, std::span<Prediction> own);

  std::unique_ptr<Module> module_;
  std::unique_ptr<DataModule> data_;
  std::unique_ptr<PredictionSession> session_;
  DataInfo info_;
  ClassReader classes_{{}};
  std::set<std::string> told_unseen_;
};

}  // namespace fulmen::detail
