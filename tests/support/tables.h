#pragma once

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {

/// 60 rows with a number, a category, and a class that is "yes" in one row of five.
inline std::string pets_csv() {
  std::string text = "weight,colour,adopted\n";
  for (int row = 0; row < 60; ++row) {
    text += std::to_string(row * 7 % 31 + (row % 5 == 0 ? 20 : 0)) + ".5," +
            std::array{"red", "gr\u00FCn", "sky blue"}.at(row % 3) +
            (row % 5 == 0 ? ",yes\n" : ",no\n");
  }
  return text;
}

inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t place = 0; (place = text.find(from, place)) != std::string::npos; place += to.size())
    text.replace(place, from.size(), to);
  return text;
}

/// One tensor of all of an epoch's batches.
inline at::Tensor all_of(std::optional<DataLoader> loader, const std::string& name) {
  std::vector<at::Tensor> parts;
  while (const std::optional<Batch> batch = loader.value().next()) parts.push_back((*batch)[name]);
  return at::cat(parts);
}

/// Runs the program on a table, with an Mlp.
class OnTable : public testing::Test {
 protected:
  Result fit_on(const std::string& text, const std::vector<std::string>& more = {},
                const std::string& command = "fit") const {
    inputs.write("pets.csv", text);
    return run_in(root, command, config, more);
  }
  Result from_last(const std::string& command, std::vector<std::string> more) const {
    more.insert(more.begin(), {command, "--ckpt_path", last_of(root)});
    return run(more);
  }
  Row last_scores(int version = 0, const std::string& column = "val_loss") const {
    return rows_with(root / ("version_" + std::to_string(version)) / "metrics.csv", column).back();
  }

  TempDir inputs;
  TempDir root;
  fs::path config = inputs.write("run.yaml", R"(seed_everything: 1
trainer: {max_epochs: 2}
model: Mlp
data:
  class_path: TableData
  init_args: {path: pets.csv, target: adopted, val_fraction: 0.25, batch_size: 8}
)");
};

}  // namespace fulmen::test
