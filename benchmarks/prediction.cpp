#include <fmt/format.h>
#include <fulmen/fulmen.h>
#include <fulmen/models/mlp.h>

#include <algorithm>
#include <fstream>

#include "cases.h"

namespace fulmen::bench {
namespace {

constexpr std::array kColours = {"red", "green", "blue"};

Row row_number(int64_t index, int64_t columns) {
  Row row;
  for (int64_t column = 0; column < columns; ++column) {
    const uint64_t bits = detail::mix(index, column);
    row[fmt::format("column_{}", column)] =
        column % 4 == 3 ? Cell(kColours.at(bits % 3)) : Cell(static_cast<double>(bits % 999) / 8);
  }
  return row;
}

void write_table(const std::filesystem::path& path, int64_t columns) {
  std::ofstream file(path);
  for (const auto& [name, cell] : row_number(0, columns)) file << name << ',';
  file << "label\n";
  for (int64_t index = 0; index < 200; ++index) {
    for (const auto& [name, cell] : row_number(index, columns)) {
      const auto* text = std::get_if<std::string>(&cell.value);
      file << (text != nullptr ? *text : std::to_string(std::get<double>(cell.value))) << ',';
    }
    file << (index % 2 == 0 ? "yes\n" : "no\n");
  }
}

}  // namespace

void time_prediction(const std::filesystem::path& folder) {
  constexpr int kRounds = 21;
  constexpr int kCalls = 1000;
  print("columns  hidden layers    forward   predict_row   1.5 x forward + 20 (microseconds)");
  for (const auto& [columns, hidden] :
       {std::pair(8, "[100]"), std::pair(40, "[256, 256]"), std::pair(100, "[1024, 1024]")}) {
    write_table(folder / "table.csv", columns);
    std::ofstream(folder / "run.yaml") << fmt::format(
        "trainer: {{max_epochs: 1, default_root_dir: ., enable_progress_bar: false, "
        "enable_model_summary: false}}\nmodel: {{class_path: Mlp, init_args: {{hidden_sizes: "
        "{}}}}}\n"
        "data: {{class_path: TableData, init_args: {{path: table.csv, target: label}}}}\n",
        hidden);
    Experiment experiment = App().load(folder / "run.yaml");
    experiment.fit();
    const Predictor model(experiment.trainer().run_dir().value() / "checkpoints/last.safetensors");
    auto& bare = experiment.module<Mlp>();
    const Row row = row_number(1000, columns);
    const at::Tensor x = at::randn({1, experiment.data().data_info().input_shape.front()});
    const c10::NoGradGuard no_grad;
    const std::array<std::function<void()>, 2> calls = {[&] { bare.forward(x); },
                                                        [&] { model.predict_row(row); }};
    std::array<std::vector<double>, 2> times;
    for (int round = 0; round < 2 * kRounds; ++round) {
      const auto start = Clock::now();
      for (int call = 0; call < kCalls; ++call) calls.at(round % 2)();
      times.at(round % 2).push_back(1e6 * seconds_since(start) / kCalls);
    }
    for (std::vector<double>& own : times) std::ranges::sort(own);
    const double forward = times[0][kRounds / 2];
    print(fmt::format("{:7}  {:14} {:9.1f} {:13.1f} {:20.1f}", columns, hidden, forward,
                      times[1][kRounds / 2], 1.5 * forward + 20));
  }
}

}  // namespace fulmen::bench
