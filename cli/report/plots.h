#pragma once

#include <fulmen/core/formats/plot_file.h>

namespace fulmen::detail {

/// An HTML figure: a matrix as a shaded table, or curves as a chart.
std::string plot_figure(const std::string& title, const Plot& plot);

}  // namespace fulmen::detail
