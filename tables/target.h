#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/tables/table.h>

namespace fulmen::detail {

/// The column that is to be predicted: its classes, or its scale.
class Target : public Stateful {
 public:
  Target(std::string name, TargetOptions options);

  const std::string& name() const { return name_; }
  /// Those that a checkpoint must agree with, by name.
  std::map<std::string, std::string> fixed_options() const;
  /// How to read the column.
  TableRequest::Wanted wanted(bool is_required) const;

  /// Decides whether it is a class, unless a checkpoint has.
  void find_classes(const Table& table);
  /// A label or a number for each row, and NaN where there is none. A class that training does not
  /// have is refused, unless `is_lenient`.
  std::vector<double> values_in(const Table& table, bool is_lenient) const;
  /// Takes the class weights or the scale from the training rows' values.
  void fit(const std::vector<double>& values);

  bool is_class() const { return !info_.classes.empty(); }
  /// Int64 or float32. Where there is no value, it holds -100 or NaN.
  at::Tensor tensor_of(std::vector<double> values) const;
  /// Each sample's weight in the loss, if there are class weights.
  std::optional<at::Tensor> weights_of(const at::Tensor& labels, bool is_training) const;
  const DataInfo& info() const { return info_; }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  bool is_known() const { return is_class() || info_.is_regression; }
  /// For a column of numbers; none if they are no classes.
  std::vector<std::string> numbered_classes(const Table& table, size_t column) const;
  void weigh_classes(const std::vector<double>& counts);

  std::string name_;
  TargetOptions options_;
  DataInfo info_;
};

}  // namespace fulmen::detail
