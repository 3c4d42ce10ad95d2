#include <fulmen/core/files.h>
#include <fulmen/core/formats/json_file.h>
#include <fulmen/core/formats/plot_file.h>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr const char* kPlotFile = "plots.json";

}  // namespace

Plots read_plots(const std::filesystem::path& run_folder) {
  Plots plots;
  if (!std::filesystem::exists(run_folder / kPlotFile)) return plots;
  with_json_file(run_folder / kPlotFile, [&](const Json& file) {
    for (const auto& [name, saved] : file.items()) {
      Plot& plot = plots[name] = {saved.value("x_label", ""), saved.value("y_label", ""),
                                  saved.at("labels").get<std::vector<std::string>>()};
      for (const Json& row : saved.at("rows")) {
        std::vector<double>& numbers = plot.rows.emplace_back();
        // JSON has no NaN.
        for (const Json& cell : row) numbers.push_back(cell.is_null() ? NAN : cell.get<double>());
      }
    }
  });
  return plots;
}

void write_plots(const std::filesystem::path& run_folder, const Plots& plots) {
  Json file = Json::object();
  for (const auto& [name, plot] : plots) {
    file[name] = {{"labels", plot.labels}, {"rows", plot.rows}};
    if (!plot.is_matrix())
      file[name].update({{"x_label", plot.x_label}, {"y_label", plot.y_label}});
  }
  write_file_atomically(run_folder / kPlotFile,
                        {file.dump(-1, ' ', false, Json::error_handler_t::replace), "\n"});
}

}  // namespace fulmen::detail
