#pragma once

#include <fulmen/data/tables/features.h>
#include <fulmen/data/tables/table_module.h>

namespace fulmen {

namespace detail {
class RowEncoder;
}

struct TableDataOptions {
  /// Prediction from a checkpoint needs none.
  std::optional<std::filesystem::path> path;
  std::string target;
  /// Empty for every other column.
  std::vector<std::string> features;
  std::vector<std::string> drop;
  std::vector<std::string> categorical;
  std::vector<std::string> numeric;
  std::optional<std::string> id_column;
  bool standardize = true;
  bool allow_unseen = false;
  TargetOptions labels;
  TableSplitOptions split;
  TableFormatOptions format;
  DataLoaderOptions loader = {.batch_size = 64, .shuffle = true};

  void describe(Schema& schema);
};

/// The rows of a CSV, TSV, Parquet or JSON Lines file. In a batch, "x" holds the other columns,
/// with numbers standardized and text one-hot, and "y" the target: a class's label, or a number.
/// With class weights there is "sample_weight" too.
class TableData : public detail::TableModule {
 public:
  using Options = TableDataOptions;
  explicit TableData(const Options& options);

  DataInfo data_info() override;
  bool encode_rows(std::span<const Row> rows, detail::TakeBatch take) override;
  std::vector<std::string> unseen_in(const Batch& batch, int64_t sample) const override {
    return features_.unseen_in(batch["x"].const_data_ptr<float>() + sample * features_.width());
  }

 private:
  detail::TableRequest request(detail::Split split) const override;
  std::vector<std::string> input_columns(const detail::Table& table,
                                         const std::vector<int64_t>& rows) override;
  bool was_trained_on(const std::shared_ptr<const detail::Table>& table,
                      const std::vector<int64_t>& rows, const State& state) override;
  void learn(const detail::Table& table, const std::vector<int64_t>& training_rows) override;
  Stateful* learned() override { return &features_; }
  std::shared_ptr<const Dataset> dataset_of(detail::TableRows rows) override;

  Options options_;
  detail::Features features_;
  // For one row in memory. They are made on first use.
  std::shared_ptr<const detail::RowEncoder> row_encoder_;
  Batch missing_target_;
};

}  // namespace fulmen
