#include <fmt/format.h>
#include <fulmen/cli/report/chart.h>
#include <fulmen/cli/report/layer_errors.h>
#include <fulmen/cli/report/markup.h>
#include <fulmen/core/formats/csv.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <span>

namespace fulmen::detail {
namespace {

std::string error_text(double error) {
  return std::isfinite(error) ? fmt::format("{:.3g}%", error * 100) : "overflows";
}

std::vector<std::string> figures_of(const LayerError& error) {
  return {error_text(error.output_error), error_text(error.gradient_error),
          error.headroom < HUGE_VAL ? fmt::format("{:.1f}", error.headroom) : "",
          percent(error.underflow)};
}

}  // namespace

std::string layer_errors_csv(const std::vector<LayerError>& errors) {
  std::string text = "precision,layer,operation,output_error,gradient_error,headroom,underflow\n";
  for (const LayerError& error : errors) {
    text += fmt::format("{},{},{},{:g},{:g},{:g},{:g}\n", csv_cell(error.precision),
                        csv_cell(error.layer), csv_cell(error.operation), error.output_error,
                        error.gradient_error, error.headroom, error.underflow);
  }
  return text;
}

std::string layer_errors_text(const std::vector<LayerError>& errors) {
  constexpr size_t kMostShown = 10;
  std::vector<std::vector<std::string>> rows = {
      {"layer", "operation", "output error", "gradient error", "headroom", "underflow"}};
  for (const LayerError& error : std::span(errors).first(std::min(errors.size(), kMostShown))) {
    std::vector<std::string>& row = rows.emplace_back(figures_of(error));
    row.insert(row.begin(), {printable(error.layer), error.operation});
  }
  const LayerError& flushing = *std::ranges::max_element(errors, {}, &LayerError::underflow);
  return fmt::format(
      "{}: the worst {} of {} layers\n{}\nLargest output error: {}\nLargest gradient error: {}\n"
      "Least headroom: {}\nMost underflow: {}\n",
      errors.front().precision, rows.size() - 1, errors.size(), table(rows),
      printable(std::ranges::max_element(errors, {}, &LayerError::output_error)->layer),
      printable(std::ranges::max_element(errors, {}, &LayerError::gradient_error)->layer),
      printable(std::ranges::min_element(errors, {}, &LayerError::headroom)->layer),
      flushing.underflow > 0 ? printable(flushing.layer) : "none");
}

std::vector<std::string> layer_error_bars(const LayerError& error) {
  constexpr double kWidth = 100;
  // Errors from 0.01% to 100%, and headroom from 16 doublings to none.
  const std::array shares = {1 + std::log10(error.output_error) / 4,
                             1 + std::log10(error.gradient_error) / 4, 1 - error.headroom / 16,
                             error.underflow};
  std::vector<std::string> bars = figures_of(error);
  for (size_t index = 0; index < bars.size(); ++index) {
    const double share = shares[index] > 0 ? std::min(shares[index], 1.0) : 0;
    const std::string bar = fmt::format(
        R"(<rect width="{}" height="10" fill="#eee"/><rect width="{:.1f}" height="10" fill="#D55E00"/>)",
        kWidth, share * kWidth);
    bars[index] = svg_image(kWidth, 10, bar) + " " + bars[index];
  }
  return bars;
}

}  // namespace fulmen::detail
