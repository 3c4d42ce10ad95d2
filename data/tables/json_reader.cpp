#include <fmt/format.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/data/tables/table_builder.h>
#include <nlohmann/json.hpp>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr size_t kRecordsInABlock = 4096;

// Python's json module writes a missing number as NaN, which JSON lacks.
std::string with_null_for_nan(std::string_view text) {
  std::string result;
  bool is_in_string = false;
  for (size_t at = 0; at < text.size();) {
    const bool is_nan = !is_in_string && text.substr(at).starts_with("NaN");
    const size_t length = is_nan ? 3 : text[at] == '\\' ? 2 : 1;
    if (text[at] == '"') is_in_string = !is_in_string;
    result += is_nan ? "null" : text.substr(at, length);
    at += length;
  }
  return result;
}

// Takes the parser's events. The first block's keys are taken for the columns. If another turns up
// later, the rest of that pass only collects keys, and a second pass reads the cells.
class JsonReader final : public nlohmann::json::json_sax_t {
 public:
  explicit JsonReader(TableBuilder& builder) : builder_(builder) {}

  /// An object, or a whole file's list of them.
  void parse(std::string_view text, int64_t line, bool is_list) {
    record_depth_ = is_list ? 1 : 0;
    line_ = line;
    if (text.find("NaN") == std::string_view::npos) {
      nlohmann::json::sax_parse(text, this);
    } else {
      nlohmann::json::sax_parse(with_null_for_nan(text), this);
    }
  }

  /// False if another pass is needed.
  bool end_pass() {
    knows_all_keys_ = true;
    flush();
    columns_.reset();
    return !std::exchange(lacks_keys_, false);
  }

  bool null() override { return add(Type::null, "null"); }
  bool boolean(bool value) override { return add(Type::word, value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return add_integer(value); }
  bool number_unsigned(number_unsigned_t value) override { return add_integer(value); }
  bool number_float(number_float_t value, const string_t& text) override {
    return add(Type::number, text, value);
  }
  bool string(string_t& text) override { return add(Type::text, text); }
  bool binary(binary_t& /*bytes*/) override { return add(Type::structure); }

  bool start_object(size_t /*size*/) override {
    if (depth_ == record_depth_) {
      lines_.push_back(line_);
    } else {
      add(Type::structure, "{");
    }
    ++depth_;
    return true;
  }
  bool key(string_t& name) override {
    if (depth_ == record_depth_ + 1) key_ = keys_.add(name);
    if (is_in_structure()) extend_structure(nlohmann::json(name).dump() + ':');
    return true;
  }
  bool end_object() override {
    if (is_in_structure()) cells_.back().text += '}';
    if (--depth_ != record_depth_) return true;
    // The records of a list are numbered as if each had a line.
    line_ += record_depth_;
    if (lines_.size() == kRecordsInABlock) flush();
    return true;
  }
  bool start_array(size_t /*size*/) override {
    add(Type::structure, "[");
    ++depth_;
    return true;
  }
  bool end_array() override {
    if (is_in_structure()) cells_.back().text += ']';
    --depth_;
    return true;
  }
  bool parse_error(size_t /*place*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view message = error.what();
    const size_t start = message.find(record_depth_ == 1 ? "] " : ": ");
    builder_.refuse_row(line_,
                        fmt::format("is not JSON: {:.200}. Write one whole object on each line.",
                                    message.substr(start + 2)));
  }

 private:
  enum class Type : uint8_t { null, number, word, text, structure };
  struct Cell {
    int32_t row;
    int32_t key;
    Type type;
    std::string text;
    double number;
  };

  bool add(Type type, std::string text = {}, double number = NAN) {
    if (depth_ == record_depth_)
      builder_.refuse_row(line_, R"(is no object, such as {"text": "..."}. Make it one.)");
    if (is_in_structure()) {
      extend_structure(type == Type::text ? nlohmann::json(std::move(text)).dump() : text);
    } else if (depth_ == record_depth_ + 1 && type != Type::null && !lacks_keys_) {
      cells_.push_back(
          {static_cast<int32_t>(lines_.size() - 1), key_, type, std::move(text), number});
    }
    return true;
  }
  // The last cell is then a list or an object, whose JSON text is being written.
  bool is_in_structure() const {
    return depth_ > record_depth_ + 1 && !lacks_keys_ && builder_.request().keeps_structures;
  }
  void extend_structure(std::string_view piece) {
    std::string& text = cells_.back().text;
    if (text.back() != '[' && text.back() != '{' && text.back() != ':') text += ',';
    text += piece;
  }
  bool add_integer(auto value) {
    return add(Type::number, std::to_string(value), static_cast<double>(value));
  }

  void check_keys() {
    const std::deque<std::string>& keys = keys_.texts();
    if (columns_) {
      const TableRequest& request = builder_.request();
      lacks_keys_ = keys.size() > columns_->size() &&
                    (request.others != ColumnKind::skip ||
                     builder_.table().columns.size() < request.columns.size());
      return;
    }
    if (lines_.empty()) builder_.refuse_row(1, "is empty. Write an object on each line.");
    try {
      columns_ = builder_.set_header({keys.begin(), keys.end()});
    } catch (const OptionError&) {
      if (knows_all_keys_) throw;
      lacks_keys_ = true;
    }
  }

  void flush() {
    if (!lacks_keys_) check_keys();
    if (!lacks_keys_) {
      CellBlock block = builder_.new_block(std::ssize(lines_));
      for (int64_t row = 0; row < std::ssize(lines_); ++row) block.set_line(row, lines_[row]);
      for (const Cell& cell : cells_) set(block, cell);
      builder_.append(block, 0);
    }
    lines_.clear();
    cells_.clear();
  }

  void set(CellBlock& block, const Cell& cell) const {
    if (cell.key >= std::ssize(*columns_) || !(*columns_)[cell.key]) return;
    const size_t column = *(*columns_)[cell.key];
    if (cell.type == Type::structure && !builder_.request().keeps_structures) {
      const std::string& name = keys_.texts()[cell.key];
      builder_.refuse_row(
          lines_[cell.row],
          fmt::format("{} holds a list or an object. {}", quoted_cell(name),
                      builder_.request().advice_if_nested.value_or("Give it a text or a number.")));
    }
    if (cell.type == Type::number && block.takes_numbers(column)) {
      block.set_number(cell.row, column, cell.number);
    } else {
      block.set_text(cell.row, column, cell.text, /*is_typed=*/cell.type == Type::text);
    }
  }

  TableBuilder& builder_;
  Dictionary keys_;
  bool knows_all_keys_ = false;
  bool lacks_keys_ = false;
  /// The table's column for each key.
  std::optional<std::vector<std::optional<size_t>>> columns_;

  int64_t depth_ = 0;
  int64_t record_depth_ = 0;
  int64_t line_ = 0;
  int32_t key_ = 0;
  /// The line of each record in the block.
  std::vector<int64_t> lines_;
  std::vector<Cell> cells_;
};

void pass_over_json(const MappedFile& file, const TableBuilder& builder, JsonReader& reader) {
  const std::string source = builder.table().path;
  ProgressNote progress("Reading " + source, file.bytes().size());
  std::string pending;
  int64_t line = 0;
  bool has_begun = false;
  bool is_list = false;
  const auto take = [&](std::string_view piece) {
    progress.advance(piece.size());
    for (size_t end = 0; !is_list && (end = piece.find('\n')) != std::string_view::npos;) {
      const std::string_view text = trimmed(pending.append(piece.substr(0, end)));
      is_list = !has_begun && text.starts_with('[');
      piece.remove_prefix(end + 1);
      if (is_list) break;
      ++line;
      has_begun = has_begun || !text.empty();
      if (!text.empty()) reader.parse(text, line, is_list);
      pending.clear();
    }
    pending.append(piece);
  };
  decode_text(file.bytes(), source, take, builder.format().encoding);
  take("\n");
  if (is_list) reader.parse(trimmed(pending), 1, is_list);
}

}  // namespace

void read_json(const MappedFile& file, TableBuilder& builder) {
  JsonReader reader(builder);
  do {
    pass_over_json(file, builder, reader);
  } while (!reader.end_pass());
}

}  // namespace fulmen::detail
