#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/tables/table_builder.h>
#include <nlohmann/json.hpp>

namespace fulmen::detail {
namespace {

using Record = nlohmann::ordered_json;

// The first block's keys are the columns.
constexpr size_t kRecordsInABlock = 4096;

class JsonReader {
 public:
  explicit JsonReader(TableBuilder& builder) : builder_(builder) {}

  /// An object, or a whole file's list of them.
  void parse(std::string_view text, int64_t line) {
    const bool is_list = text.starts_with('[');
    const auto take = [&](int depth, Record::parse_event_t event, Record& value) {
      // Copying or freeing a value recurses.
      if (depth > 64) refuse(line, "is nested more than 64 levels deep.");
      const bool is_whole = event == Record::parse_event_t::object_end ||
                            event == Record::parse_event_t::array_end ||
                            event == Record::parse_event_t::value;
      if (!is_whole || depth != (is_list ? 1 : 0)) return true;
      add(std::move(value), line++);
      return false;
    };
    try {
      std::ignore = Record::parse(text, take);
    } catch (const Record::exception& error) {
      const std::string_view message = error.what();
      const size_t start = is_list ? message.find("] ") : message.find(": ");
      refuse(line, fmt::format("is not JSON: {:.200}. Write one whole object on each line.",
                               message.substr(start + 2)));
    }
  }

  void flush() {
    if (!columns_) read_keys();
    CellBlock block = builder_.new_block(std::ssize(records_));
    for (int64_t row = 0; const auto& [line, record] : records_) {
      block.set_line(row, line);
      for (const auto& [key, value] : record.items()) set(block, row, line, key, value);
      ++row;
    }
    builder_.append(block, 0);
    records_.clear();
  }

 private:
  [[noreturn]] void refuse(int64_t line, std::string_view problem) const {
    throw InputError(fmt::format("{}: {}", builder_.table().place_of_line(line), problem));
  }

  void add(Record record, int64_t line) {
    if (!record.is_object()) refuse(line, R"(is no object, such as {"text": "..."}. Make it one.)");
    records_.emplace_back(line, std::move(record));
    if (records_.size() == kRecordsInABlock) flush();
  }

  void read_keys() {
    Dictionary keys;
    for (const auto& [line, record] : records_) {
      for (const auto& item : record.items()) keys.add(item.key());
    }
    if (records_.empty()) refuse(1, "is empty. Write an object on each line.");
    const std::vector<std::string> names(keys.texts().begin(), keys.texts().end());
    auto& by_key = columns_.emplace();
    for (size_t place = 0; const std::optional<size_t>& column : builder_.set_header(names))
      by_key[names[place++]] = column;
  }

  void set(CellBlock& block, int64_t row, int64_t line, const std::string& key,
           const Record& value) {
    const auto [entry, is_new] = columns_.value().try_emplace(key);
    if (is_new && builder_.request().others != ColumnKind::skip) {
      warn(fmt::format("{}: the key {} is left out, since the first {} rows lack it.",
                       builder_.table().place_of_line(line), quoted_cell(key), kRecordsInABlock));
    }
    const std::optional<size_t> column = entry->second;
    if (!column || value.is_null()) return;
    if (value.is_structured()) {
      refuse(line, fmt::format("{} holds a list or an object. Give it a text or a number.",
                               quoted_cell(key)));
    }
    const ColumnKind kind = builder_.table().columns[*column].kind;
    if (value.is_number() && (kind == ColumnKind::infer || kind == ColumnKind::number)) {
      block.set_number(row, *column, value.get<double>());
    } else {
      block.set_text(row, *column, value.is_string() ? value.get<std::string>() : value.dump());
    }
  }

  TableBuilder& builder_;
  std::vector<std::pair<int64_t, Record>> records_;
  std::optional<std::map<std::string, std::optional<size_t>>> columns_;
};

}  // namespace

void read_json(const MappedFile& file, TableBuilder& builder) {
  const std::string source = builder.table().path;
  ProgressNote progress("Reading " + source, file.bytes().size());
  JsonReader reader(builder);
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
      if (!text.empty()) reader.parse(text, line);
      pending.clear();
    }
    pending.append(piece);
  };
  decode_text(file.bytes(), source, take, builder.format().encoding);
  take("\n");
  if (is_list) reader.parse(trimmed(pending), 1);
  reader.flush();
}

}  // namespace fulmen::detail
