#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

namespace fulmen::detail {

/// What a precision does to one layer, given the inputs and gradients that it has in float32. Each
/// figure is the worst of its operations and of the batches.
struct LayerError {
  /// Its errors, or the share of the type's range that it uses.
  double risk() const { return std::max({output_error, gradient_error, std::exp2(-headroom)}); }

  std::string precision;
  std::string layer;
  /// The one with the highest risk.
  std::string operation;
  /// The norm of the difference, as a share of the norm in float32.
  double output_error = 0;
  double gradient_error = 0;
  /// How often its largest value can double before it overflows.
  double headroom = HUGE_VAL;
  /// The share of the values that are not 0 in float32, but are in this precision.
  double underflow = 0;
};

constexpr const char* kLayerErrorsFile = "layers.csv";

std::string layer_errors_csv(const std::vector<LayerError>& errors);
/// The worst layers of one precision, for a terminal. They are in order of risk.
std::string layer_errors_text(const std::vector<LayerError>& errors);
/// Its four figures in HTML, each after a bar that grows with the harm.
std::vector<std::string> layer_error_bars(const LayerError& error);

}  // namespace fulmen::detail
