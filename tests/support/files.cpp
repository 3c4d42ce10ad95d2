#include "support/files.h"

#include <fulmen/backend/device/gpu.h>

#include <fstream>
#include <sstream>
#include <unistd.h>

namespace fulmen::test {
namespace {

std::vector<std::string> cells_of(const std::string& line) {
  std::vector<std::string> cells;
  std::istringstream stream(line + ",");
  for (std::string cell; std::getline(stream, cell, ',');) cells.push_back(cell);
  return cells;
}

}  // namespace

fs::path source_path(const std::string& relative) { return fs::path(FULMEN_SOURCE_DIR) / relative; }

fs::path program_path() { return fs::read_symlink("/proc/self/exe").parent_path() / "../fulmen"; }

std::string test_accelerator() { return detail::gpu_count() > 0 ? "cuda" : "cpu"; }

std::string read_text(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

TempDir::TempDir() {
  std::string pattern = (fs::temp_directory_path() / "fulmen-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = fs::canonical(pattern);
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempDir::write(const fs::path& name, const std::string& text) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << text;
  return path_ / name;
}

std::vector<Row> rows_with(const fs::path& csv, const std::string& column) {
  std::istringstream lines(read_text(csv));
  std::string line;
  std::getline(lines, line);
  const std::vector<std::string> names = cells_of(line);
  std::vector<Row> rows;
  while (std::getline(lines, line)) {
    const std::vector<std::string> cells = cells_of(line);
    if (cells.size() != names.size()) throw std::runtime_error("a ragged line: " + line);
    Row row;
    for (size_t index = 0; index < cells.size(); ++index) {
      if (!cells[index].empty()) row[names[index]] = std::stod(cells[index]);
    }
    if (row.contains(column)) rows.push_back(row);
  }
  return rows;
}

std::vector<double> column_of(const std::vector<Row>& rows, const std::string& column) {
  std::vector<double> values;
  values.reserve(rows.size());
  for (const Row& row : rows) values.push_back(row.at(column));
  return values;
}

}  // namespace fulmen::test
