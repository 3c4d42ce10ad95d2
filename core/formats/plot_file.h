#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

// `plots.json` in a run folder: the latest matrices and curves of its metrics.
namespace fulmen::detail {

struct Plot {
  bool is_matrix() const { return x_label.empty() && y_label.empty(); }

  std::string x_label;
  std::string y_label;
  /// Of the rows, and of a matrix's columns too.
  std::vector<std::string> labels;
  /// A curve's row is x, y, x, y and so on.
  std::vector<std::vector<double>> rows;
};

using Plots = std::map<std::string, Plot>;

/// None if the folder has no such file. Throws InputError.
Plots read_plots(const std::filesystem::path& run_folder);
void write_plots(const std::filesystem::path& run_folder, const Plots& plots);

}  // namespace fulmen::detail
