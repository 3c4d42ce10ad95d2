#pragma once

#include <fulmen/data/tables/table.h>

namespace fulmen::detail {

/// A text in which the names of columns, in braces, stand for a row's cells. Other braces are text.
class PromptTemplate {
 public:
  /// "{prompt}" stands for the column `prompt`. The arguments are `PromptAnswerData`'s options.
  PromptTemplate(const std::string& text, std::string prompt, std::string answer,
                 std::vector<std::string> not_filled);

  /// At least one.
  std::vector<TableRequest::Wanted> wanted() const;
  /// The columns that are filled in, which other files then need too. Throws OptionError for a name
  /// that seems mistyped, and for a column that seems forgotten.
  std::vector<std::string> bind(const Table& table);
  /// Those columns but the prompt's, for a checkpoint: each in braces.
  const std::string& required() const { return required_; }
  void require(const std::string& columns) { required_ = columns; }

  std::string filled(const Table& table, int64_t row) const;
  /// The cells alone, a line for each.
  std::string cells(const Table& table, int64_t row) const;

 private:
  struct Field {
    /// Of the braces, in the text.
    size_t begin;
    size_t end;
    std::string column;
  };

  bool fills(const std::string& column) const;
  bool is_required(const std::string& column) const;
  /// Columns that an instruction may be meaningless without, and that are not filled in.
  std::vector<std::string> unused_inputs() const;
  void check_text(const std::string& name, const Table& table);

  std::string text_;
  std::string prompt_;
  std::string answer_;
  std::vector<std::string> not_filled_;
  std::vector<Field> fields_;
  std::string required_;
};

}  // namespace fulmen::detail
