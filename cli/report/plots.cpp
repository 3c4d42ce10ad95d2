#include <fmt/format.h>
#include <fulmen/cli/report/chart.h>
#include <fulmen/cli/report/markup.h>
#include <fulmen/cli/report/plots.h>

#include <algorithm>
#include <numeric>

namespace fulmen::detail {
namespace {

constexpr size_t kMostMatrixRows = 40;
constexpr size_t kMostCurves = 20;

std::string label_at(const Plot& plot, size_t place) {
  return place < plot.labels.size() ? plot.labels[place] : std::to_string(place);
}

double cell_at(const Plot& plot, size_t row, size_t column) {
  return row < plot.rows.size() && column < plot.rows[row].size() ? plot.rows[row][column] : 0;
}

// All classes if they fit, or else those that are confused most, in their original order.
std::vector<size_t> classes_to_show(const Plot& plot) {
  std::vector<double> mistakes(std::max(plot.rows.size(), plot.labels.size()));
  for (size_t row = 0; row < plot.rows.size(); ++row) {
    for (size_t column = 0; column < std::min(plot.rows[row].size(), mistakes.size()); ++column) {
      if (row == column || !std::isfinite(plot.rows[row][column])) continue;
      mistakes[row] += plot.rows[row][column];
      mistakes[column] += plot.rows[row][column];
    }
  }
  std::vector<size_t> shown(mistakes.size());
  std::iota(shown.begin(), shown.end(), 0);
  std::ranges::stable_sort(shown, std::greater(), [&](size_t place) { return mistakes[place]; });
  shown.resize(std::min(shown.size(), kMostMatrixRows));
  std::ranges::sort(shown);
  return shown;
}

std::string matrix_figure(const std::string& title, const Plot& plot) {
  const std::vector<size_t> shown = classes_to_show(plot);
  std::string markup = "<tr><th></th>";
  for (const size_t column : shown)
    markup += fmt::format("<th>{}</th>", escaped(label_at(plot, column)));
  for (const size_t row : shown) {
    if (row >= plot.rows.size()) continue;
    markup += fmt::format("</tr>\n<tr><th>{}</th>", escaped(label_at(plot, row)));
    const double total = std::reduce(plot.rows[row].begin(), plot.rows[row].end());
    for (const size_t column : shown) {
      const double value = cell_at(plot, row, column);
      markup += fmt::format(R"-(<td style="background: rgba(0, 114, 178, {:.2f})">{:.9g}</td>)-",
                            total > 0 ? 0.6 * std::clamp(value / total, 0.0, 1.0) : 0.0, value);
    }
  }
  return fmt::format(
      "<figure><p>{}</p><div class=\"table\"><table class=\"matrix\">\n{}</tr></table></div>"
      "<figcaption>A confusion matrix has a row for each true class, and a column for each "
      "predicted one. The shade is the share of the row.{}</figcaption></figure>\n",
      escaped(title), markup,
      shown.size() < plot.rows.size()
          ? fmt::format(" These are the {} of {} classes that are confused most.", shown.size(),
                        plot.rows.size())
          : "");
}

std::string curves_figure(const std::string& title, const Plot& plot) {
  const bool is_roc = plot.y_label == "true positive rate";
  Chart chart{.title = fmt::format("{}: {}{}", title, is_roc ? "ROC curve, " : "", plot.y_label),
              .x_label = plot.x_label,
              .y_axis = Chart::Axis::linear,
              .x_range = {0, 1},
              .levels = {{0, "", {0, 1}}, {1, "", {0, 1}}},
              .most_points = 1000,
              .shows_extremes = false};
  std::vector<std::vector<Sample>> lines(std::min(plot.rows.size(), kMostCurves));
  std::string key;
  for (size_t line = 0; line < lines.size(); ++line) {
    const std::vector<double>& numbers = plot.rows[line];
    for (size_t place = 0; place + 1 < numbers.size(); place += 2)
      lines[line].push_back({numbers[place], numbers[place + 1]});
    chart.lines.push_back({lines[line], nth_pen(line)});
    if (lines.size() > 1)
      key += fmt::format("<span>{}</span>", keyed(nth_pen(line), label_at(plot, line)));
  }
  if (lines.size() < plot.rows.size())
    key += fmt::format("plots.json has {} more.", plot.rows.size() - lines.size());
  constexpr Frame kFrame{.width = 620, .height = 420};
  return fmt::format("<figure>{}<figcaption>{}</figcaption></figure>\n",
                     svg_image(kFrame.width, kFrame.height, draw(chart, kFrame)), key);
}

}  // namespace

std::string plot_figure(const std::string& title, const Plot& plot) {
  return plot.is_matrix() ? matrix_figure(title, plot) : curves_figure(title, plot);
}

}  // namespace fulmen::detail
