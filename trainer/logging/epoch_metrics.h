#pragma once

#include <fulmen/core/formats/plot_file.h>
#include <fulmen/metrics/metric.h>
#include <fulmen/trainer/metrics.h>

#include <memory>

namespace fulmen::detail {

class Group;

/// The state of each Metric that a loop has logged in this epoch, on this rank.
class EpochMetrics {
 public:
  /// What a name comes to over all ranks.
  struct Result {
    /// One under the name itself, or one for each class.
    Metrics values;
    std::optional<Plot> plot;
    bool for_logger = true;
    bool also_per_step = false;
  };

  void update(const std::string& name, std::shared_ptr<const Metric> metric,
              const at::Tensor& preds, const at::Tensor& target, const Result& flags);
  void clear() { entries_.clear(); }

  /// All ranks call these, and get the same. The first gives nothing if no rank has logged since
  /// its last call.
  std::map<std::string, Result> compute(Group& group, const std::vector<std::string>& classes);
  State state_of_all_ranks(Group& group) const;
  /// The saved ranks are shared out, if there are now more or fewer.
  void load(const State& state, const Group& group);

 private:
  struct Entry {
    /// Null after a resume, until the name is logged again.
    std::shared_ptr<const Metric> metric;
    MetricState state;
    Result flags;
  };

  std::vector<State> states_by_rank(Group& group) const;

  std::map<std::string, Entry> entries_;
  bool has_changed_ = false;
};

}  // namespace fulmen::detail
