#include <fmt/format.h>
#include <fulmen/core/descriptor.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/formats/csv.h>
#include <fulmen/tables/cell_block.h>
#include <fulmen/tables/table_writer.h>

#include <cmath>
#include <cstring>
#include <fcntl.h>

namespace fulmen::detail {
namespace {

class CsvWriter final : public TableWriter {
 public:
  explicit CsvWriter(std::filesystem::path path) : path_(std::move(path)) {}

  void write(const std::vector<OutputColumn>& columns) override {
    std::string text;
    if (!file_.is_open()) {
      file_ = Descriptor(path_, O_WRONLY | O_CREAT | O_EXCL);
      for (const OutputColumn& column : columns) add_cell(text, column.name);
      text.back() = '\n';
    }
    const size_t rows =
        std::visit([](const auto& cells) { return cells.size(); }, columns[0].cells);
    for (size_t row = 0; row < rows; ++row) {
      for (const OutputColumn& column : columns)
        std::visit([&](const auto& cells) { add_cell(text, cells[row]); }, column.cells);
      text.back() = '\n';
    }
    if (file_.is_open() && file_.write_all(text)) return;
    const std::string cause = std::strerror(errno);
    throw Error(
        fmt::format("{}: cannot write this file: {}. Check the folder's space and permissions.",
                    path_.string(), cause));
  }

 private:
  static void add_cell(std::string& text, const std::string& cell) {
    // A class such as -1 is no formula.
    text += std::isfinite(parse_number(cell).value_or(NAN)) ? cell : csv_cell(cell);
    text += ',';
  }
  static void add_cell(std::string& text, auto number) {
    fmt::format_to(std::back_inserter(text), "{},", number);
  }

  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace

std::unique_ptr<TableWriter> TableWriter::for_path(const std::filesystem::path& path) {
  if (lowercase(path.extension().string()) == ".parquet") return parquet_writer(path);
  return std::make_unique<CsvWriter>(path);
}

}  // namespace fulmen::detail
