#include <fmt/format.h>
#include <fulmen/cli/report/chart.h>
#include <fulmen/cli/report/findings.h>
#include <fulmen/cli/report/layers.h>
#include <fulmen/cli/report/markup.h>
#include <fulmen/cli/report/page.h>
#include <fulmen/cli/report/plots.h>

#include <algorithm>
#include <functional>
#include <set>

namespace fulmen::detail {
namespace {

using Runs = std::vector<RunLog>;
/// Cells of markup.
using Row = std::vector<std::string>;
using Names = std::function<std::vector<std::string>(const RunLog&)>;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fulmen report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: white; max-width: 1280px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
h3 { margin-bottom: .3em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1.4em .2em 0; border-bottom: 1px solid #eee; min-width: 4em }
.matrix th, .matrix td { text-align: right; padding: .3em .6em; min-width: 2em; overflow-wrap: normal }
svg { vertical-align: middle }
.finding { background: #fff4e8; border-left: 4px solid #D55E00; padding: .4em .8em; margin: .4em 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 520px), 1fr)); gap: 1.5em }
figure { margin: 0 }
figure > svg { width: 100%; height: auto }
figcaption, .note { font-size: 13px; color: #555 }
figcaption span { display: inline-block; margin-right: 1em }
</style>
</head>
<body>
<h1>fulmen report</h1>
)";

std::string table_element(const std::vector<Row>& rows) {
  std::string markup = "<div class=\"table\"><table>\n";
  for (const Row& row : rows) {
    markup += "<tr>";
    for (const std::string& cell : row)
      markup += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", cell);
    markup += "</tr>\n";
  }
  return markup + "</table></div>\n";
}

// A run keeps its colour all over the page.
Pen pen_of(const Runs& runs, const RunLog& run) { return nth_pen(&run - runs.data()); }

std::string overview(const Runs& runs) {
  std::set<std::string> losses;
  for (const RunLog& run : runs)
    std::ranges::copy(run.losses(), std::inserter(losses, losses.end()));
  std::vector<Row> rows = {{"Run", "Precision", "Steps", "Skipped"}};
  for (const std::string& name : losses) rows.front().push_back("Last " + escaped(name));
  for (const RunLog& run : runs) {
    Row& row = rows.emplace_back(Row{
        keyed(pen_of(runs, run), run.name), escaped(run.setting("trainer.precision")),
        run.steps() > 0 ? fmt::format("{:.0f} to {:.0f}", run.first_step, run.last_step) : "none",
        std::to_string(run.skips.size())});
    for (const std::string& name : losses)
      row.push_back(run.column(name).empty() ? ""
                                             : fmt::format("{:.5g}", run.column(name).back().y));
  }
  return table_element(rows);
}

std::string findings_section(const Runs& runs) {
  std::string markup = "<h2>What looks wrong</h2>\n";
  for (const RunLog& run : runs) {
    if (runs.size() > 1) markup += fmt::format("<h3>{}</h3>\n", keyed(pen_of(runs, run), run.name));
    const std::vector<std::string> findings = findings_of(run);
    if (findings.empty()) markup += "<p>Nothing stands out.</p>\n";
    for (const std::string& finding : findings)
      markup += fmt::format("<p class=\"finding\">{}</p>\n", escaped(finding));
  }
  return markup;
}

// The chart, with a line for each of each run's `names`.
std::string figure(Chart chart, const Runs& runs, const Names& names,
                   std::string_view remark = "") {
  std::string key;
  std::map<std::string, size_t> styles;
  for (const RunLog& run : runs) {
    for (const std::string& name : names(run)) {
      if (run.column(name).empty()) continue;
      const size_t style = styles.try_emplace(name, styles.size()).first->second;
      Pen pen = pen_of(runs, run);
      pen.dashes += style;
      if (runs.size() == 1) pen = nth_pen(style);
      chart.lines.push_back({run.column(name), pen});
      key += fmt::format("<span>{}</span>",
                         keyed(pen, runs.size() > 1 ? run.name + ": " + name : name));
    }
    if (run.steps() > 0) chart.x_range.insert(chart.x_range.end(), {run.first_step, run.last_step});
  }
  if (chart.lines.empty() && chart.marks.empty()) return "";
  constexpr Frame kFrame{.width = 620};
  return fmt::format("<figure>{}<figcaption>{}{}</figcaption></figure>\n",
                     svg_image(kFrame.width, kFrame.height, draw(chart, kFrame)), key, remark);
}

Names just(const std::string& name) {
  return [name](const RunLog& /*run*/) { return std::vector{name}; };
}

std::string charts_section(const Runs& runs) {
  Chart norms{.title = "Gradient norm, before the clip"};
  Chart scales{.title = "Loss scale", .y_axis = Chart::Axis::powers_of_two};
  for (const RunLog& run : runs) {
    const auto clip = run.clip_threshold();
    if (clip && std::ranges::count(norms.levels, *clip, &Chart::Rule::at) == 0)
      norms.levels.push_back({*clip, fmt::format("clip at {:g}", *clip), {0, 1}});
    if (run.skips.empty()) continue;
    Chart::Marks& marks = scales.marks.emplace_back();
    marks.pen = {runs.size() > 1 ? pen_of(runs, run).colour : 1};
    for (const RunLog::Skip& skip : run.skips) marks.places.push_back(skip.step);
  }
  return "<h2>Training</h2>\n<div class=\"charts\">\n" +
         figure({.title = "Losses"}, runs, &RunLog::losses) +
         figure({.title = "Learning rate", .y_axis = Chart::Axis::linear}, runs, just("lr")) +
         figure(norms, runs, &RunLog::norms) +
         figure(
             scales, runs, just("loss_scale"),
             scales.marks.empty() ? "" : "<span>Strokes at the bottom mark skipped steps.</span>") +
         "</div>\n<p class=\"note\">A long curve shows the means of stretches of steps, over a "
         "band from their lowest to their highest value.</p>\n";
}

std::string other_metrics_section(const Runs& runs) {
  constexpr size_t kMostCharts = 12;
  std::set<std::string> names;
  for (const RunLog& run : runs) {
    for (const auto& [name, samples] : run.columns) {
      const std::string family = name.substr(0, name.find('/'));
      if (family != "lr" && family != "grad_norm" && family != "step_skipped" &&
          family != "gradients" && name.find("loss") == std::string::npos)
        names.insert(name);
    }
  }
  if (names.empty()) return "";
  // A module's own names are the short ones.
  std::vector<std::string> shown(names.begin(), names.end());
  std::ranges::stable_sort(shown, {}, &std::string::size);
  shown.resize(std::min(shown.size(), kMostCharts));
  std::ranges::sort(shown);
  std::string markup = "<h2>Other metrics</h2>\n<div class=\"charts\">\n";
  for (const std::string& name : shown)
    markup += figure({.title = name, .y_axis = Chart::Axis::linear}, runs, just(name));
  markup += "</div>\n";
  if (names.size() == shown.size()) return markup;
  return markup + fmt::format("<p class=\"note\">metrics.csv has {} more.</p>\n",
                              names.size() - shown.size());
}

std::string plots_section(const Runs& runs) {
  std::string markup;
  for (const RunLog& run : runs) {
    for (const auto& [name, plot] : run.plots)
      markup += plot_figure(runs.size() > 1 ? run.name + ": " + name : name, plot);
  }
  if (markup.empty()) return "";
  return "<h2>Classes, at the last evaluation</h2>\n<div class=\"charts\">\n" + markup + "</div>\n";
}

std::string layers_section(const Runs& runs) {
  std::string markup;
  for (const RunLog& run : runs) {
    std::vector<Row> rows = {{"Layer", "Norm", "Last norm", "Would flush", "Zero already",
                              "Least headroom", "Overflowed first"}};
    for (const LayerSummary& layer : layers_of(run)) {
      rows.push_back(
          {escaped(layer.name), sparkline(layer.norms, pen_of(runs, run)),
           layer.norms.empty() ? "" : fmt::format("{:.3g}", layer.norms.back().y),
           percent(layer.underflow), percent(layer.zeros),
           layer.least_headroom ? fmt::format("{:.1f}", *layer.least_headroom) : "",
           layer.first_overflows > 0 ? fmt::format("<b>{}</b>", layer.first_overflows) : ""});
    }
    if (rows.size() == 1) continue;
    if (runs.size() > 1) markup += fmt::format("<h3>{}</h3>\n", keyed(pen_of(runs, run), run.name));
    markup += table_element(rows);
  }
  if (markup.empty()) return "";
  return "<h2>Gradients by layer</h2>\n<p class=\"note\">\"Would flush\" is the share of values "
         "too small for float16 at the loss scale. What a float16 backward pass has lost is among "
         "the zeros. Headroom is how often the scale could double before the largest value "
         "overflows. The last column counts the skipped steps whose overflow began in the "
         "layer.</p>\n" +
         markup;
}

std::string layer_errors_section(const Runs& runs) {
  constexpr size_t kMostRows = 200;
  std::string markup;
  for (const RunLog& run : runs) {
    std::map<std::string, std::vector<Row>> tables;
    for (const LayerError& error : run.layer_errors) {
      std::vector<Row>& rows = tables[error.precision];
      if (rows.empty())
        rows = {{"Layer", "Operation", "Output error", "Gradient error", "Headroom", "Underflow"}};
      if (rows.size() > kMostRows) continue;
      Row& row = rows.emplace_back(layer_error_bars(error));
      row.insert(row.begin(), {escaped(error.layer), escaped(error.operation)});
    }
    for (const auto& [precision, rows] : tables) {
      markup += fmt::format("<h3>{}</h3>\n{}",
                            escaped(runs.size() > 1 ? run.name + ": " + precision : precision),
                            table_element(rows));
    }
  }
  if (markup.empty()) return "";
  return "<h2>Which layer hurts?</h2>\n<p class=\"note\">Each layer got float32's inputs and "
         "gradients, so its errors are its own. The worst come first, and a longer bar is worse. "
         "Headroom is how often the largest value could double before it overflows.</p>\n" +
         markup;
}

std::string differences_section(const Runs& runs) {
  if (runs.size() < 2) return "";
  std::vector<const RunLog*> configured;
  std::set<std::string> options;
  std::vector<Row> rows = {{"Option"}};
  std::string markup = "<h2>Differences in the config</h2>\n";
  for (const RunLog& run : runs) {
    if (run.settings.empty()) {
      markup += fmt::format("<p class=\"note\">{} has no config.yaml.</p>\n", escaped(run.name));
      continue;
    }
    configured.push_back(&run);
    rows.front().push_back(keyed(pen_of(runs, run), run.name));
    for (const auto& [option, value] : run.settings) options.insert(option);
  }
  for (const std::string& option : options) {
    Row row = {escaped(option)};
    for (const RunLog* run : configured) row.push_back(escaped(run->setting(option)));
    if (std::set(row.begin() + 1, row.end()).size() > 1) rows.push_back(std::move(row));
  }
  if (configured.size() < 2) return markup;
  return markup + (rows.size() > 1 ? table_element(rows) : "<p>The configs are the same.</p>\n");
}

}  // namespace

bool is_report_page(std::string_view start) {
  return start.starts_with(kHead.substr(0, kHead.find("<style")));
}

std::string report_page(const Runs& runs) {
  return std::string(kHead) + overview(runs) + findings_section(runs) + layer_errors_section(runs) +
         charts_section(runs) + differences_section(runs) + layers_section(runs) +
         other_metrics_section(runs) + plots_section(runs) + "</body>\n</html>\n";
}

}  // namespace fulmen::detail
