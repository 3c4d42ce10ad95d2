#pragma once

#include <fulmen/data/built_in_data.h>
#include <fulmen/data/holdout.h>
#include <fulmen/data/tables/target.h>

namespace fulmen::detail {

/// The samples of one split.
struct TableRows {
  Split split;
  std::shared_ptr<const Table> table;
  std::vector<int64_t> indices;
  /// From `Target::batch_of`, with a row for each index. Empty if there is no target.
  Batch targets;
};

/// What the data modules on tables share: their files, the split, the target and the checkpoint.
/// A file is read when it is first needed, so prediction needs no training file.
class TableModule : public BuiltInData {
 public:
  DataInfo data_info() override;
  std::string sample_name_column() const override;
  std::string name_of_sample(int64_t index) const override;
  State state_dict() const override;
  void load_state_dict(const State& state) override;
  void load_split(const State& state) override;
  /// The weights expect the same inputs as before, so those are kept if the options allow it.
  void load_for_fine_tuning(const State& state) override;
  bool encode_rows(std::span<const Row> rows, TakeBatch take) override;
  bool encode_texts(std::span<const std::string> texts, TakeBatch take) override;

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

  explicit TableModule(Setup setup);

  /// Learns the features and the target from the training rows, unless a checkpoint has them.
  void prepare();
  bool is_prepared() const { return is_prepared_; }
  /// Tells of `rows` that have nothing to learn from, out of `all`. Throws InputError if they are
  /// so many that an empty cell may mean something.
  void leave_out(const Table& table, const std::vector<int64_t>& rows, size_t all,
                 std::string_view why, std::string_view cure = "Fill them in") const;
  TableRows rows_of(Split split);
  /// As `TableRows::targets`, for so many rows that have none.
  Batch missing_targets(size_t rows) const;

 private:
  /// The columns to read, beside the target.
  virtual TableRequest request(Split split) const = 0;
  /// The columns that the model sees. `rows` are those with a target.
  virtual std::vector<std::string> input_columns(const Table& /*table*/,
                                                 const std::vector<int64_t>& /*rows*/) {
    return {};
  }
  /// What the split knows the rows by; by default, by those columns.
  virtual Samples samples_in(const Table& table, const std::vector<double>& targets);
  /// Whether the state of a checkpoint without a record of its samples fits these training rows.
  virtual bool was_trained_on(const std::shared_ptr<const Table>& /*table*/,
                              const std::vector<int64_t>& rows, const State& state) {
    return had_samples(state, rows.size());
  }
  virtual void learn(const Table& /*table*/, const std::vector<int64_t>& /*training_rows*/) {}
  /// The object that `learn` fills, for checkpoints to hold. Null if there is none.
  virtual Stateful* learned() { return nullptr; }
  virtual std::shared_ptr<const Dataset> dataset_of(TableRows rows) = 0;
  /// Nothing if a sample is more than a text.
  virtual std::optional<Row> row_of_text(const std::string& /*text*/) const { return {}; }
  virtual DataLoaderOptions loader_options(Split /*split*/) const { return setup_.loader; }

  std::shared_ptr<const Table> read(const std::filesystem::path& path, const std::string& option,
                                    Split split) const;
  /// Empty if there is no target.
  std::vector<double> targets_in(const Table& table, Split split) const;
  void read_main_file();
  std::optional<DataLoader> loader_of(Split split) override;

  Setup setup_;
  Holdout holdout_;
  bool is_prepared_ = false;
  /// A checkpoint was loaded. Its run left out the unlabelled rows, so they are not refused now.
  bool is_restored_ = false;
  /// What a checkpoint holds beside the record of the split.
  State state_;
  std::shared_ptr<const Table> main_table_;
  std::vector<double> main_targets_;
  SplitRows main_rows_;
  std::shared_ptr<const Table> predicted_table_;
  std::array<std::shared_ptr<const Dataset>, 4> datasets_;
};

}  // namespace fulmen::detail
