#pragma once

#include <fulmen/data/tables/table.h>

#include <deque>

namespace fulmen::detail {

/// With a point for its decimal mark, and no other marks.
std::optional<double> parse_number(std::string_view text);

/// Whether pandas takes the cell for a missing value, as it does "NA".
bool is_missing_marker(std::string_view text);

/// What a column's cells have been like, for deciding what it holds and for naming a bad cell.
struct CellCounts {
  struct Example {
    /// 0 if there is none.
    int64_t line = 0;
    std::string text;
  };
  struct DecimalMark {
    Example first;
    /// It has been seen where it cannot be a separator of thousands, as in 0.5.
    bool is_certain = false;
  };

  /// `other`'s lines are counted from `lines_before`.
  void add(const CellCounts& other, int64_t lines_before);

  int64_t numbers = 0;
  int64_t words = 0;
  /// How many of those numbers and words a Parquet or JSON file stores as text.
  int64_t typed = 0;
  /// A cell was taken for missing that would be a value in a column of categories.
  bool has_lost_marker = false;
  bool has_na = false;
  Example first_word;
  Example first_infinite;
  DecimalMark point;
  DecimalMark comma;
};

/// Texts, each kept once and numbered.
class Dictionary {
 public:
  int32_t add(std::string_view text);
  const std::deque<std::string>& texts() const { return texts_; }

 private:
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, int32_t> codes_;
};

/// Turns some rows' cells into numbers and codes. Blocks can be filled side by side.
class CellBlock {
 public:
  CellBlock(const std::vector<Column>& columns, const TableFormatOptions& format, int64_t rows);

  /// Call it before setting the row's cells. A row that gets no line is dropped as empty.
  void set_line(int64_t row, int64_t line) {
    cell(row, columns_.size()) = static_cast<double>(line);
  }
  /// `is_typed` if the format tells text from numbers and from missing values, as CSV does not.
  void set_text(int64_t row, size_t column, std::string_view text, bool is_typed = false);
  /// Whether the column holds numbers, or may. Only such a column takes `set_number`.
  bool takes_numbers(size_t column) const {
    return columns_[column].kind == ColumnKind::infer ||
           columns_[column].kind == ColumnKind::number;
  }
  void set_number(int64_t row, size_t column, double number);

 private:
  friend class TableBuilder;
  struct ColumnPart {
    ColumnKind kind;
    CellCounts counts;
    Dictionary words;
    /// For a column of text, whose cells are not compared.
    std::vector<std::string> texts;
    /// Cells such as "None", by row: missing among numbers, and values among words.
    std::vector<std::pair<int64_t, std::string>> markers;
  };

  double& cell(int64_t row, size_t column) { return cells_[row * (columns_.size() + 1) + column]; }
  CellCounts::Example example(int64_t row, std::string_view text);
  /// False if it is no number.
  bool set_numeral(int64_t row, size_t column, std::string_view text);
  void note_mark(CellCounts::DecimalMark& use, char mark, int64_t row, std::string_view text);

  const TableFormatOptions* format_;
  /// The decimal mark, or 0 if both a point and a comma may be.
  char decimal_ = 0;
  std::vector<ColumnPart> columns_;
  int64_t rows_;
  std::vector<double> cells_;
};

}  // namespace fulmen::detail
