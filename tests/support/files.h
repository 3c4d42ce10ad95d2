#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace fulmen::test {

namespace fs = std::filesystem;

/// A path in the checkout.
fs::path source_path(const std::string& relative);

/// The fulmen that was linked as these tests were.
fs::path program_path();

/// "cuda" if the test is shown a GPU, simulated or real; or else "cpu".
std::string test_accelerator();

std::string read_text(const fs::path& path);

/// A folder that is removed at the end of the test.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }
  fs::path write(const fs::path& name, const std::string& text) const;

 private:
  fs::path path_;
};

/// The cells of one line that are not empty, by column.
using Row = std::map<std::string, double>;

/// The rows of a metrics.csv that have a value in `column`. Throws if a line's length is wrong.
std::vector<Row> rows_with(const fs::path& csv, const std::string& column);
std::vector<double> column_of(const std::vector<Row>& rows, const std::string& column);

}  // namespace fulmen::test
