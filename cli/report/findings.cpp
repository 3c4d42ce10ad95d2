#include <fmt/format.h>
#include <fulmen/cli/report/findings.h>
#include <fulmen/cli/report/layers.h>
#include <fulmen/cli/report/markup.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

using Findings = std::vector<std::string>;

// Fewer values show no trend.
constexpr size_t kFewestForTrend = 20;

double share_of(size_t part, size_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

void check_norms(const RunLog& run, const std::string& column, Findings& findings) {
  std::vector<double> norms;
  for (const auto& [step, norm] : run.column(column)) {
    if (std::isfinite(norm) && !run.is_skipped(step)) norms.push_back(norm);
  }
  if (norms.empty()) return;
  const auto middle = norms.begin() + std::ssize(norms) / 2;
  std::ranges::nth_element(norms, middle);
  const std::string whose =
      column == "grad_norm" ? "" : " of optimizer " + column.substr(column.find('/') + 1);
  const auto share_above = [&](double limit) {
    return share_of(std::ranges::count_if(norms, [&](double norm) { return norm > limit; }),
                    norms.size());
  };
  const std::optional<double> clip = run.clip_threshold();
  if (clip && share_above(*clip) >= 0.5) {
    findings.push_back(fmt::format(
        "{} of steps{} were clipped: the median norm is {:.3g}, and gradient_clip_val is {:g}. The "
        "clip then sets the size of a step, rather than catching outliers. If that is not meant, "
        "raise it.",
        percent(share_above(*clip)), whose, *middle, *clip));
  }
  if (*middle == 0) {
    findings.push_back(
        fmt::format("The gradient{} was zero in {} of steps. Look for dead units or a detached "
                    "loss; in float16, raise the loss scale.",
                    whose, percent(1 - share_above(0))));
  } else if (!clip && norms.size() >= kFewestForTrend && share_above(100 * *middle) > 0 &&
             run.setting("trainer.gradient_clip_algorithm") != "value") {
    findings.push_back(
        fmt::format("The gradient's norm{} reached {:.3g}, against a median of {:.3g}. Unless a "
                    "hook clips, set gradient_clip_val.",
                    whose, std::ranges::max(norms), *middle));
  }
}

// A dynamic scale starts too high by design, and comes down in the first steps.
size_t skips_to_settle(const RunLog& run) {
  size_t count = 0;
  for (double scale = INFINITY; count < std::min<size_t>(run.skips.size(), 16); ++count) {
    const RunLog::Skip& skip = run.skips[count];
    if (skip.step >= 32 || skip.loss_scale <= 1 || skip.loss_scale >= scale) break;
    scale = skip.loss_scale;
  }
  return count;
}

void check_skips(const RunLog& run, Findings& findings) {
  const size_t rows = run.column("step_skipped").size();
  const size_t steps = run.has_all_skips ? static_cast<size_t>(run.steps()) : rows;
  if (share_of(run.skips.size() - skips_to_settle(run), steps) < 0.05) return;
  std::map<std::string, size_t> reasons;
  for (const RunLog::Skip& skip : run.skips) ++reasons[skip.reason];
  const std::string reason =
      std::ranges::max_element(reasons, {}, [](const auto& entry) { return entry.second; })->first;
  // With no row, there is no telling how long the run was.
  const std::string count =
      rows == 0 ? fmt::format("{} step(s) were skipped before a row was logged", run.skips.size())
                : fmt::format("{} of steps were skipped ({} of {})",
                              percent(share_of(run.skips.size(), steps)), run.skips.size(), steps);
  findings.push_back(
      fmt::format("{}{}. Look for NaN in the data, lower the learning rate, or try bf16-mixed.",
                  count, reason.empty() ? "" : "; the usual reason is: " + reason));
}

void check_scale(const RunLog& run, Findings& findings) {
  const std::span<const Sample> scales = run.column("loss_scale");
  if (scales.empty()) return;
  const double highest = std::ranges::max(scales, {}, &Sample::y).y;
  const bool has_fallen = scales.back().y <= 8 && highest >= 16 * scales.back().y;
  if (!has_fallen) return;
  findings.push_back(fmt::format(
      "The loss scale fell from {:g} to {:g}, where small gradients are lost in float16. Something "
      "keeps overflowing: try bf16-mixed, or a lower learning rate.",
      highest, scales.back().y));
}

void check_training_loss(const RunLog& run, const std::string& name, Findings& findings) {
  const std::span<const Sample> values = run.column(name);
  if (values.size() < kFewestForTrend) {
    findings.push_back(
        fmt::format("'{}' has {} row(s), too few to judge a trend by. A lower "
                    "trainer.log_every_n_steps gives more.",
                    name, values.size()));
    return;
  }
  // A run that resumes late may have little left to learn.
  const bool has_most_steps = run.first_step < run.steps();
  std::vector<double> tenths;
  for (size_t tenth = 0; tenth < 10; ++tenth) {
    const size_t start = tenth * values.size() / 10;
    tenths.push_back(mean_of(values.subspan(start, (tenth + 1) * values.size() / 10 - start)));
  }
  const double best = std::ranges::min(tenths);
  const double first = std::max(tenths.front(), values.front().y);
  // The rise must also be large against the earlier fall, since near 0 noise alone can double a
  // loss.
  if (tenths.back() - best > std::max(0.5 * std::abs(best), 0.25 * (first - best))) {
    findings.push_back(
        fmt::format("'{}' has diverged: it was {:.4g} at its best, and is {:.4g} at the end. Lower "
                    "the learning rate, or clip.",
                    name, best, tenths.back()));
  } else if (has_most_steps && tenths.back() > tenths.front() - 0.01 * std::abs(tenths.front())) {
    findings.push_back(fmt::format(
        "'{}' has not fallen: it was {:.4g} in the first tenth of the run, and is {:.4g} in the "
        "last. Check the learning rate, as with fulmen lr-find.",
        name, tenths.front(), tenths.back()));
  }
}

void check_validation_loss(const std::string& name, std::span<const Sample> values,
                           Findings& findings) {
  const Sample best = std::ranges::min(values, {}, &Sample::y);
  const double rise = values.back().y - best.y;
  if (values.size() < 3 ||
      !(rise > std::max(0.1 * std::abs(best.y), 0.05 * (values.front().y - best.y))))
    return;
  findings.push_back(fmt::format(
      "'{}' was lowest at step {:.0f}, at {:.4g}, and has risen to {:.4g}. The model may be "
      "overfitting: keep the best weights with ModelCheckpoint, or add EarlyStopping.",
      name, best.x, best.y, values.back().y));
}

void check_loss(const RunLog& run, const std::string& name, Findings& findings) {
  const std::span<const Sample> values = run.column(name);
  const auto is_bad = [](const Sample& sample) { return !std::isfinite(sample.y); };
  if (const auto bad = std::ranges::find_if(values, is_bad); bad != values.end()) {
    findings.push_back(
        fmt::format("'{}' was not finite in {} of {} rows, first at step {:.0f}. No loss scale "
                    "mends that: check the data and the learning rate.",
                    name, std::ranges::count_if(values, is_bad), values.size(), bad->x));
  } else if (name.starts_with("val") && !name.ends_with("_step")) {
    check_validation_loss(name, values, findings);
  } else if ((name.starts_with("train") || name == "loss") && !name.ends_with("_epoch")) {
    check_training_loss(run, name, findings);
  }
}

void check_layers(const RunLog& run, Findings& findings) {
  std::vector<LayerSummary> layers = layers_of(run);
  const auto overflows = std::ranges::max_element(layers, {}, &LayerSummary::first_overflows);
  if (overflows != layers.end() && overflows->first_overflows > 16) {
    findings.push_back(
        fmt::format("Overflows began most often in the layer '{}': in {} steps. Look there first.",
                    overflows->name, overflows->first_overflows));
  }
  // What float16 has flushed already shows as zeros, with all other values near the bottom.
  const auto lost = [](const LayerSummary& layer) {
    return layer.underflow + (layer.least_headroom.value_or(INFINITY) > 28 ? layer.zeros : 0);
  };
  std::erase_if(layers, [&](const LayerSummary& layer) { return !(lost(layer) >= 0.1); });
  if (!run.is_float16 || layers.empty()) return;
  const LayerSummary worst = std::ranges::max(layers, {}, lost);
  findings.push_back(
      fmt::format("Gradients seem to vanish in float16 in {} layer(s); in '{}', {} of the values. "
                  "Raise the loss scale, or use bf16-mixed.",
                  layers.size(), worst.name, percent(lost(worst))));
}

}  // namespace

std::vector<std::string> findings_of(const RunLog& run) {
  if (run.columns.empty() && run.skips.size() == skips_to_settle(run))
    return {
        "Nothing was logged: the run trained for fewer steps than trainer.log_every_n_steps, or "
        "for none."};
  Findings findings;
  for (const std::string& name : run.losses()) check_loss(run, name, findings);
  for (const std::string& name : run.norms()) check_norms(run, name, findings);
  check_skips(run, findings);
  check_scale(run, findings);
  const std::span<const Sample> rates = run.column("lr");
  if (const double idle = share_of(std::ranges::count(rates, 0.0, &Sample::y), rates.size());
      idle > 0.1 && rates.size() >= kFewestForTrend) {
    findings.push_back(fmt::format(
        "The learning rate was 0 in {} of steps. Check the schedule's length and its interval.",
        percent(idle)));
  }
  check_layers(run, findings);
  return findings;
}

}  // namespace fulmen::detail
