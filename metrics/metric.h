#pragma once

#include <fulmen/core/state.h>

#include <optional>
#include <vector>

namespace fulmen {

/// What a metric has seen so far: sums, and lists of rows, by name. The trainer keeps one for each
/// logged name, joins those of the ranks, and saves them in checkpoints.
class MetricState : public Stateful {
 public:
  /// Adds to the sum of this name, in float64 or int64.
  void add(const std::string& name, const at::Tensor& value);
  /// Appends a copy of the rows to the list of this name.
  void append(const std::string& name, const at::Tensor& rows);
  /// The sum, or the rows end to end, on the CPU.
  at::Tensor operator[](const std::string& name) const;

  bool empty() const { return sums_.empty() && lists_.empty(); }
  /// As if this had seen the other's batches too.
  void merge(const MetricState& other);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  std::map<std::string, at::Tensor> sums_;
  std::map<std::string, std::vector<at::Tensor>> lists_;
};

/// Lines for the report to draw beside a metric, with x and y from 0 to 1.
struct MetricCurves {
  std::string x_label;
  std::string y_label;
  /// Each is [points, 2], in order of x. If there are several, there is one for each class.
  std::vector<at::Tensor> lines;
};

/// A score over a whole epoch, which a mean over its batches would get wrong. It holds only its
/// options, so one object serves any number of names: `log("val_f1", F1Score(), logits, labels)`.
class Metric {
 public:
  virtual ~Metric() = default;

  virtual void update(MetricState& state, const at::Tensor& preds,
                      const at::Tensor& target) const = 0;
  /// One number, which is logged; or one for each class; or a matrix, which the report draws.
  virtual at::Tensor compute(const MetricState& state) const = 0;
  virtual std::optional<MetricCurves> curves(const MetricState& /*state*/) const { return {}; }

  /// The value for these samples alone.
  at::Tensor operator()(const at::Tensor& preds, const at::Tensor& target) const;
};

}  // namespace fulmen
