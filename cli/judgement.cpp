#include <fmt/format.h>
#include <fulmen/cli/judgement.h>
#include <fulmen/core/metric_mode.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace fulmen::detail {
namespace {

struct OverSeeds {
  double spread() const { return highest - lowest; }

  double mean = 0;
  double lowest = NAN;
  double highest = NAN;
};

OverSeeds over_seeds(const Contender& contender,
                     const std::function<double(const Trial&)>& value_of) {
  std::vector<double> values;
  OverSeeds result;
  for (const Trial& trial : contender.trials) {
    values.push_back(value_of(trial));
    result.mean += values.back() / static_cast<double>(contender.trials.size());
  }
  if (std::isfinite(result.mean)) {
    result.lowest = std::ranges::min(values);
    result.highest = std::ranges::max(values);
  }
  return result;
}

OverSeeds metric_over_seeds(const Contender& contender, const std::string& name) {
  return over_seeds(contender, [&](const Trial& trial) {
    return trial.final_metrics.contains(name) ? trial.final_metrics.at(name) : NAN;
  });
}

const Trial* failed_trial(const Contender& contender) {
  const auto found = std::ranges::find_if(
      contender.trials, [](const Trial& trial) { return !trial.failure.empty(); });
  return found != contender.trials.end() ? &*found : nullptr;
}

class Judge {
 public:
  Judge(const Contender& first, const CompareOptions& options, const Metrics& available)
      : options_(options),
        metric_(
            options.metric.value_or(available.contains("val_loss") ? "val_loss" : "train_loss")),
        higher_is_better_(mode_of(metric_, options.mode) == "max"),
        reference_(metric_over_seeds(first, metric_)) {}

  const std::string& metric() const { return metric_; }

  std::string rule(const std::string& first) const {
    return fmt::format(
        "Judged on {} ({} is better) against {}, with a tolerance of {:g}%{}.", metric_,
        higher_is_better_ ? "higher" : "lower", first, 100 * options_.tolerance,
        options_.seeds > 1
            ? fmt::format(". Means of {} seeds; the spread is from the lowest to the highest",
                          options_.seeds)
            : ". One seed cannot tell a difference from chance: try --seeds 3");
  }

  std::string distance(const OverSeeds& value) const {
    const double difference = value.mean - reference_.mean;
    if (!std::isfinite(difference) || reference_.mean == 0)
      return fmt::format("{:+.2g}", difference);
    return fmt::format("{:+.2g} ({:+.2f}%)", difference,
                       100 * difference / std::abs(reference_.mean));
  }

  // A verdict in capitals fails the comparison.
  std::string verdict(const Contender& contender, bool is_first) const {
    const OverSeeds value = metric_over_seeds(contender, metric_);
    if (failed_trial(contender) != nullptr || !std::isfinite(value.mean)) return "FAILED";
    if (is_first) return "reference";
    if (!std::isfinite(reference_.mean)) return "no reference";
    const double loss = (value.mean - reference_.mean) * (higher_is_better_ ? -1 : 1);
    if (std::abs(loss) <= options_.tolerance * std::abs(reference_.mean)) return "same";
    // A precision's own spread excuses it only if some seed of it does as well as one of the
    // reference's.
    const bool overlap = value.lowest <= reference_.highest && reference_.lowest <= value.highest;
    if (std::abs(loss) <= std::max(overlap ? value.spread() : 0, reference_.spread()))
      return "within the spread";
    return loss > 0 ? "WORSE" : "better";
  }

 private:
  const CompareOptions& options_;
  std::string metric_;
  bool higher_is_better_;
  OverSeeds reference_;
};

}  // namespace

Judgement judge(const std::vector<Contender>& contenders, const CompareOptions& options) {
  Metrics available;
  for (const Contender& contender : contenders) {
    for (const Trial& trial : contender.trials)
      available.insert(trial.final_metrics.begin(), trial.final_metrics.end());
  }
  const Judge referee(contenders.front(), options, available);

  std::vector<std::vector<std::string>> rows = {{"precision"}};
  for (const auto& entry : available) rows.front().push_back(entry.first);
  rows.front().insert(rows.front().end(),
                      {"distance", "spread", "skipped", "ms/step", "peak MB", "verdict"});
  Judgement judgement;
  std::string failures;
  for (const Contender& contender : contenders) {
    const bool is_first = &contender == &contenders.front();
    const auto mean_of = [&](auto Trial::* field) {
      return over_seeds(contender,
                        [&](const Trial& trial) { return static_cast<double>(trial.*field); })
          .mean;
    };
    std::vector<std::string>& row = rows.emplace_back(1, contender.name);
    for (const auto& entry : available)
      row.push_back(fmt::format("{:.5g}", metric_over_seeds(contender, entry.first).mean));
    const OverSeeds value = metric_over_seeds(contender, referee.metric());
    const std::string verdict = referee.verdict(contender, is_first);
    row.insert(row.end(),
               {is_first ? "-" : referee.distance(value),
                options.seeds > 1 ? fmt::format("{:.2g}", value.spread()) : "-",
                fmt::format("{:.6g}", std::round(10 * mean_of(&Trial::skipped_steps)) / 10),
                fmt::format("{:.2f}", 1e3 * mean_of(&Trial::seconds_per_step)),
                fmt::format("{:.1f}", mean_of(&Trial::peak_bytes) / 1e6), verdict});
    judgement.any_worse = judgement.any_worse || verdict == "WORSE" || verdict == "FAILED";
    if (verdict != "FAILED") continue;
    const Trial* failed = failed_trial(contender);
    failures +=
        fmt::format("\n{} failed: {}", contender.name,
                    failed != nullptr ? failed->failure : referee.metric() + " is not finite.");
  }
  judgement.report =
      table(rows) + "\n" + printable(referee.rule(contenders.front().name) + failures);
  return judgement;
}

}  // namespace fulmen::detail
