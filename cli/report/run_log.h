#pragma once

#include <fulmen/cli/report/layer_errors.h>
#include <fulmen/cli/report/samples.h>
#include <fulmen/core/formats/plot_file.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace fulmen::detail {

/// What a run has left in its folder.
struct RunLog {
  struct Skip {
    double step;
    /// Empty if only `metrics.csv` tells of it.
    std::string reason;
    double loss_scale = 1;
  };

  /// Reads `metrics.csv`, and `skipped_steps.csv`, `layers.csv` and `plots.json` if they are there.
  /// The run may still be writing them. Throws InputError.
  explicit RunLog(const std::filesystem::path& folder);

  /// Empty for a name that was never logged.
  std::span<const Sample> column(const std::string& column_name) const;
  /// Those with "loss" in their name.
  std::vector<std::string> losses() const;
  /// The columns of the gradient's norm: one for each optimizer.
  std::vector<std::string> norms() const;
  std::string setting(const std::string& option) const;
  /// The threshold, if the trainer clips the norm that it logs.
  std::optional<double> clip_threshold() const;
  bool is_skipped(double step) const;
  double steps() const { return last_step - first_step + 1; }

  std::string name;
  /// Whether gradients were computed in float16.
  bool is_float16 = false;
  /// From `config.yaml`, by their dotted names.
  std::map<std::string, std::string> settings;
  /// Each by step.
  std::map<std::string, std::vector<Sample>> columns;
  Plots plots;
  /// Those of `fulmen compare --layers`.
  std::vector<LayerError> layer_errors;
  /// One for each step, in order.
  std::vector<Skip> skips;
  /// If false, `skips` covers only the steps that have a row in `metrics.csv`.
  bool has_all_skips = false;
  double first_step = 0;
  double last_step = -1;
};

}  // namespace fulmen::detail
