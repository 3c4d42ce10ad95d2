#pragma once

#include <fulmen/data/data_module.h>

// What the results of `predict_step`, which are on the CPU, say of the data's target.
namespace fulmen::detail {

/// The name of the tensor that is about the target. Empty if that is not clear.
std::string main_output(const Batch& prediction);

/// With the model's output for a standardized target in that target's own units, as float64.
Batch in_units_of_target(Batch prediction, const DataInfo& info);

/// With a first dimension of 1 again, if a model that ends in squeeze() has taken that away.
at::Tensor unsqueezed(const at::Tensor& output, int64_t samples);

/// Reads a classifier's logits, probabilities or labels, batch after batch.
class ClassReader {
 public:
  struct Result {
    /// Each sample's class. Nothing where its scores are NaN.
    std::vector<std::optional<std::string>> names;
    /// Contiguous float32 of [samples, classes]. Undefined if the model gives labels.
    at::Tensor probabilities;
  };

  explicit ClassReader(std::vector<std::string> classes) : classes_(std::move(classes)) {}

  /// `values` have a row for each sample. Nothing if they are not a classifier's.
  std::optional<Result> read(const std::string& output, const at::Tensor& values);
  std::string name_of(int64_t label) const;

 private:
  at::Tensor probabilities_of(const std::string& output, const at::Tensor& values);

  std::vector<std::string> classes_;
  /// Whether the scores are probabilities already, once a batch has shown it.
  std::optional<bool> are_probabilities_;
};

}  // namespace fulmen::detail
