#pragma once

#include <fulmen/data/tables/model_output.h>
#include <fulmen/data/tables/table_writer.h>

namespace fulmen::detail {

/// Lays out predictions, which are on the CPU, as a table with a row for each sample.
class PredictionColumns {
 public:
  explicit PredictionColumns(DataInfo info) : info_(std::move(info)) {}

  /// The rows of the next batch, which has that many `samples`. Throws InputError if its
  /// predictions make no such rows, or other columns than before.
  std::vector<OutputColumn> next(const DataModule& data, const Batch& prediction, int64_t samples);
  int64_t rows() const { return rows_; }

 private:
  void add_tensors(std::vector<OutputColumn>& columns, const Batch& prediction, int64_t samples);
  /// False if the values are not a classifier's.
  bool add_classes(std::vector<OutputColumn>& columns, const std::string& name,
                   const at::Tensor& values);

  DataInfo info_;
  ClassReader classes_{info_.classes};
  int64_t rows_ = 0;
  /// The name and the type of each column.
  std::vector<std::pair<std::string, size_t>> layout_;
};

}  // namespace fulmen::detail
