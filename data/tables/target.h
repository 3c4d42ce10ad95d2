#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/data/tables/table.h>

namespace fulmen::detail {

/// The column that is to be predicted: its classes, or its scale.
class Target : public Stateful {
 public:
  /// A pretrained model may predict in the target's own units. It is then standardized unasked only
  /// if its scale is far from 1.
  Target(std::string name, TargetOptions options, bool may_be_pretrained = true);

  const std::string& name() const { return name_; }
  /// Those that a checkpoint must agree with, by name.
  std::map<std::string, std::string> fixed_options() const;
  /// How to read the column.
  TableRequest::Wanted wanted(bool is_required) const;

  /// Decides whether it is a class, unless a checkpoint has.
  void find_classes(const Table& table);
  /// A label or a number for each row, and NaN where there is none. A class that training does not
  /// have is refused, and so is a row of totals, unless `is_lenient`.
  std::vector<double> values_in(const Table& table, bool is_lenient) const;
  /// Takes the class weights and the positive class, or the scale, from the training rows' values.
  void fit(const std::vector<double>& values);

  bool is_class() const { return !info_.classes.empty(); }
  /// "y" as int64 or float32, with -100 or NaN where there is no value. With class weights, also
  /// each sample's "sample_weight".
  Batch batch_of(std::vector<double> values, bool is_training) const;
  const DataInfo& info() const { return info_; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  bool is_known() const { return is_class() || info_.is_regression; }
  void refuse_totals(const Table& table) const;
  void weigh_classes();
  void standardize(const std::vector<double>& values);

  std::string name_;
  TargetOptions options_;
  bool may_be_pretrained_;
  DataInfo info_;
  /// The training rows of each class. The first release did not save them.
  std::vector<double> counts_;
  /// Checkpoints of the first release split by position, so exactly the same rows must be kept.
  bool is_from_first_release_ = false;
};

}  // namespace fulmen::detail
