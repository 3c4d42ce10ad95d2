#pragma once

#include <fulmen/data/split.h>
#include <fulmen/tables/target.h>

namespace fulmen::detail {

/// What the data modules on tables share: their files, the split, the target and the checkpoint.
/// A file is read when it is first needed, so prediction needs no training file.
class TableModule : public DataModule {
 public:
  std::optional<DataLoader> train_dataloader() override { return loader_of(Split::train); }
  std::optional<DataLoader> val_dataloader() override { return loader_of(Split::val); }
  std::optional<DataLoader> test_dataloader() override { return loader_of(Split::test); }
  std::optional<DataLoader> predict_dataloader() override { return loader_of(Split::predict); }

  DataInfo data_info() override;
  std::string sample_name_column() const override;
  std::string name_of_sample(int64_t index) const override;
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 protected:
  struct Setup {
    std::optional<std::filesystem::path> path;
    TableSplitOptions split;
    TableFormatOptions format;
    DataLoaderOptions loader;
    std::optional<Target> target;
    /// The column that names a row in the predictions.
    std::optional<std::string> id_column;
    /// The options that a checkpoint must agree with, by name.
    std::map<std::string, std::string> fixed_options;
  };
  /// The samples of one split.
  struct Rows {
    Split split;
    std::shared_ptr<const Table> table;
    std::vector<int64_t> indices;
    /// If there is a target: its tensor, and perhaps "sample_weight".
    at::Tensor target;
    std::optional<at::Tensor> weights;
  };

  explicit TableModule(Setup setup);

  /// Learns from the training rows, unless a checkpoint has told what they would.
  void prepare();
  bool is_prepared() const { return is_prepared_; }

 private:
  /// The columns to read, beside the target.
  virtual TableRequest request(Split split) const = 0;
  virtual void learn(const Table& /*table*/, const std::vector<int64_t>& /*training_rows*/) {}
  /// What it has learned.
  virtual Stateful* learned() { return nullptr; }
  virtual std::shared_ptr<const Dataset> dataset_of(Rows rows) = 0;
  virtual DataLoaderOptions loader_options(Split split, const DataLoaderOptions& given) const;

  std::shared_ptr<const Table> read(const std::filesystem::path& path, const std::string& option,
                                    Split split) const;
  /// Empty if there is no target.
  std::vector<double> targets_in(const Table& table, Split split) const;
  /// Splits the table's rows that have a target.
  std::array<std::vector<int64_t>, 3> split_table(const Table& table,
                                                  const std::vector<double>& targets,
                                                  double val_fraction, double test_fraction);
  void read_main_file();
  std::optional<Rows> rows_of(Split split);
  std::optional<DataLoader> loader_of(Split split);

  Setup setup_;
  std::optional<uint64_t> seed_;
  bool is_prepared_ = false;
  State state_;
  std::shared_ptr<const Table> main_table_;
  std::vector<double> main_targets_;
  std::array<std::vector<int64_t>, 3> main_rows_;
  std::shared_ptr<const Table> predicted_table_;
  std::array<std::shared_ptr<const Dataset>, 4> datasets_;
};

}  // namespace fulmen::detail
