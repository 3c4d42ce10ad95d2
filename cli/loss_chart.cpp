#include <fmt/format.h>
#include <fulmen/cli/loss_chart.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

constexpr double kChartWidth = 800;
constexpr double kLeft = 70;
constexpr double kRight = kChartWidth - 170;
constexpr size_t kMostPoints = 200;

// One value for each stretch of steps; NaN where there is none.
using Curve = std::vector<double>;

// Curves that agree lie on top of each other, so each has a dash of its own as well as a colour.
// The colours start with Okabe and Ito's, which colour-blind readers can tell apart.
std::string stroke(size_t index) {
  constexpr const char* kColours[] = {"#444444", "#D55E00", "#0072B2", "#009E73", "#CC79A7",
                                      "#E69F00", "#56B4E9", "#882255", "#999933", "#332288"};
  constexpr const char* kDashes[] = {"none", "7 4", "2 3", "10 3 2 3"};
  return fmt::format(R"(fill="none" stroke="{}" stroke-dasharray="{}" stroke-width="{}")",
                     kColours[index % std::size(kColours)],
                     kDashes[index == 0 ? 0 : 1 + (index - 1) % 3], 1.6);
}

std::string label(double x, double y, const std::string& text, const char* anchor) {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\">{}</text>\n", x, y, anchor,
                     text);
}

// Round values from `low` to `high`, about `count` of them.
std::vector<double> ticks(double low, double high, double count) {
  const double rough = (high - low) / count;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  double step = 10 * power;
  for (const double factor : {5, 2, 1}) {
    if (factor * power >= rough) step = factor * power;
  }
  std::vector<double> values;
  for (auto index = std::llround(std::ceil(low / step)); static_cast<double>(index) * step <= high;
       ++index) {
    values.push_back(static_cast<double>(index) * step);
  }
  return values;
}

Curve averaged(const Contender& contender, size_t steps, size_t stretch) {
  Curve sums((steps + stretch - 1) / stretch);
  Curve counts(sums.size());
  for (const Trial& trial : contender.trials) {
    for (size_t step = 0; step < trial.losses.size(); ++step) {
      if (!std::isfinite(trial.losses[step])) continue;
      sums[step / stretch] += trial.losses[step];
      ++counts[step / stretch];
    }
  }
  for (size_t point = 0; point < sums.size(); ++point) sums[point] /= counts[point];
  return sums;
}

class Panel {
 public:
  Panel(std::vector<Curve> curves, double top, double height, bool may_be_logarithmic)
      : curves_(std::move(curves)), top_(top), height_(height) {
    for (const Curve& curve : curves_) {
      for (const double value : curve) {
        low_ = std::fmin(low_, value);
        high_ = std::fmax(high_, value);
      }
    }
    if (std::isnan(low_)) low_ = high_ = 0;
    logarithmic_ = may_be_logarithmic && low_ > 0 && high_ > 100 * low_;
    low_ = position(low_);
    high_ = position(high_);
    const double margin =
        std::max(0.05 * (high_ - low_), high_ == 0 && low_ == 0 ? 1 : 1e-4 * std::abs(high_));
    low_ -= margin;
    high_ += margin;
  }

  std::string draw(const std::string& title, double steps, double stretch) const {
    const auto x_of = [&](double step) { return std::lerp(kLeft, kRight, step / steps); };
    std::string svg = label(kLeft, top_ - 10, title, "start");
    for (const double tick : ticks(low_, high_, logarithmic_ ? std::min(6.0, high_ - low_) : 6)) {
      svg += fmt::format("<path d=\"M{} {:.1f}H{}\" stroke=\"#e4e4e4\"/>\n", kLeft, y_of(tick),
                         kRight);
      svg += label(kLeft - 6, y_of(tick) + 4,
                   fmt::format("{:g}", logarithmic_ ? std::pow(10, tick) : tick), "end");
    }
    for (const double tick : ticks(0, steps, std::min(8.0, steps))) {
      svg += label(x_of(tick), top_ + height_ + 16, fmt::format("{:.0f}", tick), "middle");
    }
    for (size_t index = 0; index < curves_.size(); ++index) {
      std::string path;
      bool pen_down = false;
      for (size_t point = 0; point < curves_[index].size(); ++point) {
        const double y = y_of(position(curves_[index][point]));
        const double x = x_of(std::min(steps, (static_cast<double>(point) + 0.5) * stretch));
        // The short stroke lets a point that stands alone show.
        if (std::isfinite(y))
          path +=
              fmt::format("{}{:.1f} {:.1f}{}", pen_down ? "L" : "M", x, y, pen_down ? "" : "h1");
        pen_down = std::isfinite(y);
      }
      svg += fmt::format("<path d=\"{}\" {}/>\n", path, stroke(index));
    }
    return svg;
  }

 private:
  double position(double value) const { return logarithmic_ ? std::log10(value) : value; }
  double y_of(double at) const { return top_ + height_ * (high_ - at) / (high_ - low_); }

  std::vector<Curve> curves_;
  double top_;
  double height_;
  double low_ = NAN;
  double high_ = NAN;
  bool logarithmic_ = false;
};

}  // namespace

std::string loss_chart(const std::vector<Contender>& contenders) {
  size_t steps = 1;
  for (const Contender& contender : contenders) {
    for (const Trial& trial : contender.trials) steps = std::max(steps, trial.losses.size());
  }
  const size_t stretch = (steps + kMostPoints - 1) / kMostPoints;
  std::vector<Curve> losses;
  std::vector<Curve> distances;
  std::string legend;
  for (const Contender& contender : contenders) {
    const double y = 44 + 20 * static_cast<double>(losses.size());
    legend += fmt::format("<path d=\"M{} {}h28\" {}/>\n", kRight + 14, y, stroke(losses.size()));
    legend += label(kRight + 48, y + 4, contender.name, "start");
    losses.push_back(averaged(contender, steps, stretch));
    std::ranges::transform(losses.back(), losses.front(),
                           std::back_inserter(distances.emplace_back()), std::minus());
  }

  const std::string title =
      stretch > 1 ? fmt::format("Training loss, as means of {} steps", stretch) : "Training loss";
  const auto last = static_cast<double>(steps);
  const auto width = static_cast<double>(stretch);
  return fmt::format(
             "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"500\" viewBox=\"0 0 "
             "{0} 500\" font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"100%\" "
             "height=\"100%\" fill=\"white\"/>\n",
             kChartWidth) +
         Panel(losses, 34, 230, /*may_be_logarithmic=*/true).draw(title, last, width) +
         Panel(distances, 320, 136, /*may_be_logarithmic=*/false)
             .draw("Distance from " + contenders.front().name, last, width) +
         label((kLeft + kRight) / 2, 492, "step", "middle") + legend + "</svg>\n";
}

}  // namespace fulmen::detail
