#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/csv.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/table_writer.h>

#include <cmath>
#include <cstring>

namespace fulmen::detail {
namespace {

// A class such as -1 is no formula, and a spreadsheet shows it as it is. -0012 it would not.
bool is_plain_negative_number(const std::string& cell) {
  return cell.size() <= 16 && cell.starts_with('-') && parse_number(cell) &&
         cell.find_first_not_of("0123456789.", 1) == std::string::npos &&
         (cell[1] != '0' || cell[2] == '.');
}

class CsvWriter final : public TableWriter {
 public:
  explicit CsvWriter(std::filesystem::path path) : TableWriter(std::move(path)) {}

  void write(const std::vector<OutputColumn>& columns) override {
    std::string text;
    if (!std::exchange(has_header_, true)) {
      for (const OutputColumn& column : columns) text += csv_cell(column.name) + ',';
      text.back() = '\n';
    }
    const size_t rows =
        std::visit([](const auto& cells) { return cells.size(); }, columns[0].cells);
    for (size_t row = 0; row < rows; ++row) {
      for (const OutputColumn& column : columns)
        std::visit([&](const auto& cells) { add_cell(text, cells[row]); }, column.cells);
      text.back() = '\n';
    }
    if (!draft().file().write_all(text)) fail(std::strerror(errno));
  }

 private:
  static void add_cell(std::string& text, const std::optional<std::string>& cell) {
    if (cell) text += is_plain_negative_number(*cell) ? *cell : csv_cell(*cell);
    text += ',';
  }
  static void add_cell(std::string& text, auto number) {
    if (!std::isnan(number)) fmt::format_to(std::back_inserter(text), "{}", number);
    text += ',';
  }

  bool has_header_ = false;
};

}  // namespace

TableWriter::TableWriter(std::filesystem::path path)
    : path_(std::move(path)), draft_(path_.parent_path()) {
  if (!draft_.file().is_open()) fail(std::strerror(errno));
}

void TableWriter::fail(const std::string& cause) const {
  throw Error(fmt::format(
      "{}: cannot write this file: {}. No part of it is left. Check the folder's space and "
      "permissions.",
      path_.string(), cause));
}

std::filesystem::path TableWriter::close() {
  finish();
  if (std::filesystem::exists(path_)) path_ = free_name_beside(path_);
  if (!draft_.publish_as(path_)) fail(std::strerror(errno));
  return path_;
}

std::unique_ptr<TableWriter> TableWriter::for_path(const std::filesystem::path& path) {
  if (lowercase(path.extension().string()) == ".parquet") return parquet_writer(path);
  return std::make_unique<CsvWriter>(path);
}

}  // namespace fulmen::detail
