#include <fmt/format.h>
#include <fulmen/cli/report/chart.h>
#include <fulmen/cli/report/markup.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace fulmen::detail {
namespace {

using Axis = Chart::Axis;

// The distance between two larger values could overflow.
bool is_drawable(double value) { return std::abs(value) < 1e300; }

struct Extent {
  void add(double value) {
    if (!is_drawable(value)) return;
    low = std::fmin(low, value);
    high = std::fmax(high, value);
  }

  double low = NAN;
  double high = NAN;
};

struct Stretch {
  double x = 0;
  double mean = NAN;
  Extent extent;
};

std::vector<Stretch> stretches_of(std::span<const Sample> samples, size_t most) {
  const size_t length = (samples.size() + most - 1) / most;
  std::vector<Stretch> stretches;
  for (size_t start = 0; start < samples.size(); start += length) {
    const auto part = samples.subspan(start, std::min(length, samples.size() - start));
    Stretch& stretch =
        stretches.emplace_back(Stretch{std::midpoint(part.front().x, part.back().x)});
    for (const Sample& sample : part) stretch.extent.add(sample.y);
    if (const double mean = mean_of(part); is_drawable(mean)) stretch.mean = mean;
  }
  return stretches;
}

// Maps values to pixels.
class Ruler {
 public:
  Ruler(Extent values, Axis axis, double first_pixel, double last_pixel, double margin)
      : first_pixel_(first_pixel), last_pixel_(last_pixel) {
    if (std::isnan(values.low)) values = {0, 1};
    const bool is_wide = axis == Axis::as_needed && values.high > 100 * values.low;
    if (values.low > 0 && (is_wide || axis == Axis::logarithmic)) base_ = 10;
    if (values.low > 0 && axis == Axis::powers_of_two) base_ = 2;
    low_ = position(values.low);
    high_ = position(values.high);
    const double size = std::max(std::abs(low_), std::abs(high_));
    double room = margin * (high_ - low_);
    if (high_ - low_ <= 1e-6 * size + 1e-290) room = base_ > 0 || size < 1e-280 ? 1 : size / 10;
    low_ -= room;
    high_ += room;
  }

  double pixel(double value) const {
    return std::lerp(first_pixel_, last_pixel_, (position(value) - low_) / (high_ - low_));
  }

  // Round values, about `count` of them.
  std::vector<double> ticks(double count, bool whole) const {
    const bool whole_powers = base_ == 2 || (base_ == 10 && high_ - low_ >= 2);
    const double low = base_ > 0 && !whole_powers ? std::pow(base_, low_) : low_;
    const double high = base_ > 0 && !whole_powers ? std::pow(base_, high_) : high_;
    const double rough =
        std::max((high - low) / count, whole_powers || (whole && base_ == 0) ? 1.0 : 0.0);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    double step = 10 * power;
    for (const double factor : {5, 2, 1}) {
      if (factor * power >= rough) step = factor * power;
    }
    std::vector<double> values;
    for (int index = 0; index <= count; ++index) {
      const double tick = (std::ceil(low / step) + index) * step;
      if (tick <= high) values.push_back(whole_powers ? std::pow(base_, tick) : tick);
    }
    return values;
  }

 private:
  double position(double value) const {
    return base_ > 0 ? std::log(value) / std::log(base_) : value;
  }

  double first_pixel_;
  double last_pixel_;
  /// 0 for a linear axis.
  double base_ = 0;
  double low_ = 0;
  double high_ = 0;
};

std::string tick_label(double value) {
  const bool is_whole = value == std::round(value) && std::abs(value) < 1e8;
  return is_whole ? fmt::format("{}", static_cast<int64_t>(value)) : fmt::format("{:g}", value);
}

std::string path_element(const std::string& shape, const std::string& attributes) {
  return fmt::format("<path d=\"{}\" {}/>\n", shape, attributes);
}

std::string curve(const std::vector<Stretch>& stretches, const Ruler& across, const Ruler& up,
                  const Pen& pen) {
  std::string shape;
  for (size_t index = 0; index < stretches.size(); ++index) {
    const auto is_gap = [&](size_t at) {
      return at >= stretches.size() || std::isnan(stretches[at].mean);
    };
    if (is_gap(index)) continue;
    const double x = across.pixel(stretches[index].x);
    const double y = up.pixel(stretches[index].mean);
    // A point that stands alone becomes a small square.
    const bool is_alone = is_gap(index - 1) && is_gap(index + 1);
    shape += fmt::format("{}{:.1f} {:.1f}{}", is_gap(index - 1) ? 'M' : 'L', x, y,
                         is_alone ? "m-1 -1h2v2h-2z" : "");
  }
  return path_element(shape, pen.attributes());
}

std::string band(const std::vector<Stretch>& stretches, const Ruler& across, const Ruler& up,
                 const Pen& pen) {
  std::string shape;
  for (const Stretch& stretch : stretches) {
    if (!(stretch.extent.high > stretch.extent.low)) continue;
    shape += fmt::format("M{:.1f} {:.1f}V{:.1f}", across.pixel(stretch.x),
                         up.pixel(stretch.extent.low), up.pixel(stretch.extent.high));
  }
  return shape.empty() ? ""
                       : path_element(shape, Pen{pen.colour}.attributes() + R"( opacity="0.2")");
}

}  // namespace

// The colours start with Okabe and Ito's, which colour-blind readers can tell apart.
std::string Pen::attributes() const {
  constexpr const char* kColours[] = {"#444444", "#D55E00", "#0072B2", "#009E73", "#CC79A7",
                                      "#E69F00", "#56B4E9", "#882255", "#999933", "#332288"};
  constexpr const char* kDashes[] = {"7 4", "2 3", "10 3 2 3"};
  return fmt::format(R"(fill="none" stroke="{}" stroke-dasharray="{}" stroke-width="1.6")",
                     kColours[colour % std::size(kColours)],
                     dashes == 0 ? "none" : kDashes[(dashes - 1) % std::size(kDashes)]);
}

std::string svg_text(double x, double y, std::string_view text, const char* anchor) {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\">{}</text>\n", x, y, anchor,
                     escaped(text));
}

std::string svg_image(double width, double height, const std::string& elements) {
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} "
      "{1}\" font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" "
      "fill=\"white\"/>\n{2}</svg>\n",
      width, height, elements);
}

// Blue and red come first, and grey, which the rules have, last.
Pen nth_pen(size_t index) {
  constexpr size_t kOrder[] = {2, 1, 3, 4, 5, 6, 7, 8, 9, 0};
  return {kOrder[index % std::size(kOrder)], index / std::size(kOrder)};
}

std::string keyed(const Pen& pen, const std::string& name) {
  return svg_image(26, 8, fmt::format("<path d=\"M0 4h22\" {}/>", pen.attributes())) +
         escaped(name);
}

std::string draw(const Chart& chart, const Frame& frame) {
  Extent xs;
  Extent ys;
  std::vector<std::vector<Stretch>> lines;
  for (const Chart::Line& line : chart.lines) {
    if (!line.samples.empty()) xs.add(line.samples.front().x);
    if (!line.samples.empty()) xs.add(line.samples.back().x);
    for (const Stretch& stretch :
         lines.emplace_back(stretches_of(line.samples, chart.most_points))) {
      ys.add(stretch.mean);
      if (!chart.shows_extremes) continue;
      ys.add(stretch.extent.low);
      ys.add(stretch.extent.high);
    }
  }
  for (const double x : chart.x_range) xs.add(x);
  for (const Chart::Rule& level : chart.levels) ys.add(level.at);
  const double left = 70;
  const double right = frame.width - 28;
  const double top = frame.top + 32;
  const double bottom = frame.top + frame.height - 38;
  const Ruler across(xs, chart.x_axis, left, right, 0);
  const Ruler up(ys, chart.y_axis, bottom, top, 0.07);

  std::string svg = svg_text(left, top - 12, chart.title, "start") +
                    svg_text((left + right) / 2, bottom + 32, chart.x_label, "middle");
  const auto level_at = [&](double y) { return fmt::format("M{} {:.1f}H{}", left, y, right); };
  for (const double tick : up.ticks(6, /*whole=*/false)) {
    svg += path_element(level_at(up.pixel(tick)), R"(stroke="#e4e4e4")");
    svg += svg_text(left - 6, up.pixel(tick) + 4, tick_label(tick), "end");
  }
  for (const double tick : across.ticks(8, /*whole=*/chart.x_label == "step"))
    svg += svg_text(across.pixel(tick), bottom + 16, tick_label(tick), "middle");
  for (size_t index = 0; chart.shows_extremes && index < lines.size(); ++index)
    svg += band(lines[index], across, up, chart.lines[index].pen);
  for (size_t index = 0; index < lines.size(); ++index)
    svg += curve(lines[index], across, up, chart.lines[index].pen);
  for (const auto& [y, label, pen] : chart.levels) {
    svg += path_element(level_at(up.pixel(y)), pen.attributes());
    svg += svg_text(right, up.pixel(y) - 5, label, "end");
  }
  for (const auto& [x, label, pen] : chart.places) {
    svg +=
        path_element(fmt::format("M{:.1f} {}V{}", across.pixel(x), top, bottom), pen.attributes());
    svg += svg_text(across.pixel(x) - 6, bottom - 8, label, "end");
  }
  for (const auto& [places, pen] : chart.marks) {
    std::set<int64_t> pixels;
    for (const double x : places) pixels.insert(std::llround(across.pixel(x)));
    std::string shape;
    for (const int64_t x : pixels) shape += fmt::format("M{} {}v-9", x, bottom + 3);
    svg += path_element(shape, pen.attributes() + R"( class="marks")");
  }
  return svg;
}

std::string sparkline(std::span<const Sample> samples, const Pen& pen) {
  const std::vector<Stretch> stretches = stretches_of(samples, 50);
  Extent xs;
  Extent ys;
  for (const Stretch& stretch : stretches) {
    xs.add(stretch.x);
    ys.add(stretch.mean);
  }
  return svg_image(110, 20,
                   curve(stretches, Ruler(xs, Axis::linear, 2, 108, 0),
                         Ruler(ys, Axis::as_needed, 18, 2, 0), pen));
}

}  // namespace fulmen::detail
