#include <fmt/format.h>
#include <fulmen/cli/loss_chart.h>
#include <fulmen/cli/report/chart.h>

#include <cmath>

namespace fulmen::detail {
namespace {

// Over the seeds; NaN where none has a finite loss.
std::vector<Sample> mean_losses(const Contender& contender, size_t steps) {
  std::vector<Sample> means;
  for (size_t step = 0; step < steps; ++step) {
    std::vector<Sample> of_seeds;
    for (const Trial& trial : contender.trials) {
      if (step < trial.losses.size()) of_seeds.push_back({0, trial.losses[step]});
    }
    means.push_back({static_cast<double>(step), mean_of(of_seeds)});
  }
  return means;
}

}  // namespace

std::string loss_chart(const std::vector<Contender>& contenders) {
  constexpr size_t kMostPoints = 200;
  constexpr double kChartWidth = 650;
  size_t steps = 1;
  for (const Contender& contender : contenders) {
    for (const Trial& trial : contender.trials) steps = std::max(steps, trial.losses.size());
  }
  const size_t stretch = (steps + kMostPoints - 1) / kMostPoints;
  Chart upper{.title = stretch > 1 ? fmt::format("Training loss, as means of {} steps", stretch)
                                   : "Training loss",
              .most_points = kMostPoints,
              .shows_extremes = false};
  Chart lower = upper;
  lower.title = "Distance from " + contenders.front().name;
  lower.y_axis = Chart::Axis::linear;
  std::vector<std::vector<Sample>> losses(contenders.size());
  std::vector<std::vector<Sample>> distances(contenders.size());
  std::string legend;
  for (size_t index = 0; index < contenders.size(); ++index) {
    distances[index] = losses[index] = mean_losses(contenders[index], steps);
    for (size_t step = 0; step < steps; ++step) distances[index][step].y -= losses.front()[step].y;
    const Pen pen{index, index};
    upper.lines.push_back({losses[index], pen});
    lower.lines.push_back({distances[index], pen});
    const double y = 44 + 20 * static_cast<double>(index);
    legend += fmt::format("<path d=\"M{} {}h28\" {}/>\n", kChartWidth - 6, y, pen.attributes());
    legend += svg_text(kChartWidth + 28, y + 4, contenders[index].name, "start");
  }
  return svg_image(
      800, 500, draw(upper, {0, kChartWidth, 300}) + draw(lower, {295, kChartWidth, 205}) + legend);
}

}  // namespace fulmen::detail
