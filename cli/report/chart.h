#pragma once

#include <fulmen/cli/report/samples.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// Line charts in SVG.
namespace fulmen::detail {

/// Curves that agree lie on top of each other, so they can differ in dashes as well as in colour.
struct Pen {
  size_t colour = 0;
  size_t dashes = 0;

  std::string attributes() const;
};

/// For the lines of a chart, in turn.
Pen nth_pen(size_t index);
/// A name after a stroke of its pen, for a legend.
std::string keyed(const Pen& pen, const std::string& name);

struct Chart {
  enum class Axis : uint8_t {
    linear,
    /// Logarithmic, if the values are all above 0 and far apart.
    as_needed,
    logarithmic,
    powers_of_two,
  };
  struct Line {
    /// In order of x. A y that is not finite leaves a gap.
    std::span<const Sample> samples;
    Pen pen;
  };
  /// A level or a place to compare with.
  struct Rule {
    double at;
    std::string label;
    Pen pen;
  };
  /// Strokes along the bottom.
  struct Marks {
    std::vector<double> places;
    Pen pen;
  };

  std::string title;
  std::string x_label = "step";
  Axis x_axis = Axis::linear;
  Axis y_axis = Axis::as_needed;
  /// Values of x to cover, beside those of the lines.
  std::vector<double> x_range;
  std::vector<Line> lines;
  std::vector<Rule> levels;
  std::vector<Rule> places;
  std::vector<Marks> marks;
  /// A line with more samples is drawn as the means of stretches, over a band of their extremes.
  size_t most_points = 400;
  bool shows_extremes = true;
};

struct Frame {
  double top = 0;
  double width = 800;
  double height = 280;
};

/// The chart as elements for `svg_image`.
std::string draw(const Chart& chart, const Frame& frame);
/// An image of one line's shape, small enough for a table's cell.
std::string sparkline(std::span<const Sample> samples, const Pen& pen);
std::string svg_text(double x, double y, std::string_view text, const char* anchor);
std::string svg_image(double width, double height, const std::string& elements);

}  // namespace fulmen::detail
