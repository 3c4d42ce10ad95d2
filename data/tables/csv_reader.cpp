#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/data/tables/arrow_status.h>
#include <fulmen/data/tables/csv_dialect.h>
#include <fulmen/data/tables/table_builder.h>

#include <arrow/buffer.h>
#include <arrow/csv/chunker.h>
#include <arrow/csv/parser.h>
#include <mutex>
#include <unordered_set>

namespace fulmen::detail {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 17U;
constexpr size_t kMostHeaderBytes = size_t{4} << 20U;
constexpr size_t kMostRowBytes = size_t{64} << 20U;

// Whole rows of the file, which one thread parses.
struct CsvChunk {
  std::optional<CellBlock> block;
  int64_t lines = 0;
  /// Why a row is refused, with its line in the chunk. The line in the file is known only later.
  CellCounts::Example problem;
  bool has_filled_row = false;
  /// The rows of empty cells that were kept after the last filled one.
  int64_t empty_rows_at_end = 0;
};

// Drives Arrow's chunker and parser itself. Arrow's StreamingReader would first copy each cell into
// an array, which takes a third longer.
class CsvReader {
 public:
  CsvReader(const MappedFile& file, TableBuilder& builder) : file_(file), builder_(builder) {}

  void read() {
    const std::string source = builder_.table().path;
    const bool is_wide = is_wide_text(file_.bytes());
    ProgressNote progress("Reading " + source, file_.bytes().size() / (is_wide ? 2 : 1));
    const size_t bytes_at_a_time = 16 * kChunkBytes * at::get_num_threads();
    size_t next_parse = bytes_at_a_time;
    const auto take = [&](std::string_view piece) {
      filter_ ? filter_->append(piece, pending_) : void(pending_.append(piece));
      progress.advance(piece.size());
      if (pending_.size() < next_parse) return;
      parse_pending();
      next_parse = 2 * pending_.size() + bytes_at_a_time;
    };
    decode_text(file_.bytes(), source, take, builder_.format().encoding);
    pending_ += '\n';
    parse_pending();
    if (!pending_.empty() || columns_.empty()) refuse_endless_row();
    // Spreadsheets pad their data with empty rows. Dropping them renumbers no other row.
    if (empty_rows_at_end_ > 1 && columns_.size() > 1) builder_.drop_last_rows(empty_rows_at_end_);
  }

 private:
  [[noreturn]] void refuse_endless_row() const {
    builder_.refuse_row(lines_ + 1,
                        pending_.empty()
                            ? "there is no header here. Add one, or lower data.skip_rows."
                            : "a quote is not closed, or the row is longer than 64 MB. Close the "
                              "quote, or set data.quoting to false if quotes are ordinary text.");
  }

  void read_header() {
    dialect_ = CsvDialect::of(std::string_view(pending_).substr(0, kMostHeaderBytes),
                              builder_.format(), builder_.request());
    builder_.has_semicolons = dialect_.delimiter == ';';
    if (dialect_.has_initial_spaces)
      filter_.emplace(dialect_.delimiter).append(std::exchange(pending_, {}), pending_);
    std::string_view rest = pending_;
    std::optional<std::vector<std::string>> cells;
    for (; lines_ <= dialect_.rows_above_header; ++lines_) {
      cells = dialect_.take_row(rest);
      if (cells) continue;
      pending_ = std::string(rest);
      refuse_endless_row();
    }
    if (cells.value() == std::vector<std::string>(1))
      throw InputError(builder_.table().path.string() + ": is empty. Add a header and rows.");
    columns_ = builder_.set_header(*cells);
    pending_.erase(0, pending_.size() - rest.size());
  }

  // The bytes of the whole rows at the text's start: about a chunk's worth, if there are as many.
  size_t whole_rows_in(std::string_view text) const {
    arrow::csv::ParseOptions options = dialect_.parse_options();
    std::shared_ptr<arrow::Buffer> whole;
    std::shared_ptr<arrow::Buffer> partial;
    // Each column adds a fixed cost to a chunk, so a wide table gets larger chunks.
    for (size_t size = std::max(kChunkBytes, 256 * columns_.size());; size *= 2) {
      const std::string_view start = text.substr(0, size);
      // Without quotes, Arrow need only look for the last line feed.
      options.newlines_in_values = dialect_.quoting && start.find('"') != std::string_view::npos;
      check_arrow(arrow::csv::MakeChunker(options)->Process(std::make_shared<arrow::Buffer>(start),
                                                            &whole, &partial),
                  builder_.table().path);
      if (whole->size() > 0 || size >= text.size()) return whole->size();
    }
  }

  // False for a row that is ignored as empty.
  bool is_sample(std::string_view row) const {
    if (builder_.request().keeps_empty_rows)
      return !trimmed(row).empty() || row.find(dialect_.delimiter) != std::string_view::npos;
    const std::string blanks = {dialect_.delimiter, ' ', '\t', '"'};
    return row.find_first_not_of(blanks) != std::string_view::npos;
  }

  CsvChunk parse(std::string_view text) const {
    CsvChunk chunk;
    arrow::csv::ParseOptions options = dialect_.parse_options();
    std::unordered_set<int64_t> blank_lines;
    options.invalid_row_handler = [&](const arrow::csv::InvalidRow& row) {
      if (is_sample(row.text) && chunk.problem.line == 0) {
        chunk.problem = {
            row.number,
            fmt::format(
                "has {} cell(s), and the header has {}: {}. Correct or remove the row. A cell that "
                "holds the delimiter {} needs quotes around it.",
                row.actual_columns, columns_.size(), quoted_cell(row.text),
                quoted_cell({&dialect_.delimiter, 1}))};
      }
      blank_lines.insert(row.number);
      return arrow::csv::InvalidRowResult::Skip;
    };
    arrow::csv::BlockParser parser(options, static_cast<int32_t>(columns_.size()), /*first_row=*/1,
                                   std::numeric_limits<int32_t>::max());
    uint32_t length = 0;
    check_arrow(parser.Parse(text, &length), builder_.table().path);
    chunk.lines = parser.total_num_rows();
    std::vector<int64_t> lines;
    for (int64_t line = 1; line <= chunk.lines; ++line) {
      if (!blank_lines.contains(line)) lines.push_back(line);
    }
    CellBlock& block = chunk.block.emplace(builder_.new_block(parser.num_rows()));
    const std::vector<uint8_t> is_filled = fill(block, parser, lines);
    chunk.has_filled_row = std::ranges::count(is_filled, 1) > 0;
    if (builder_.request().keeps_empty_rows && std::ranges::count(is_filled, 0) > 0) {
      dialect_.visit_rows(text, columns_.size(), [&](int64_t line, std::string_view cells) {
        if (!is_sample(cells) || blank_lines.contains(line)) return true;
        const int64_t row = std::ranges::lower_bound(lines, line) - lines.begin();
        block.set_line(row, line);
        chunk.empty_rows_at_end = is_filled[row] != 0 ? 0 : chunk.empty_rows_at_end + 1;
        return true;
      });
    }
    const bool may_swallow = !builder_.format().quoting &&
                             text.find('"') != std::string_view::npos &&
                             std::ranges::count(text, '\n') > chunk.lines;
    if (const int64_t line =
            may_swallow ? dialect_.row_that_swallows_others(text, columns_.size()) : 0) {
      chunk.problem = {
          line,
          "a quote opens here and closes further down, around lines that look like whole rows. "
          "Set data.quoting to false if quotes are ordinary text, or to true if that is one cell."};
    }
    return chunk;
  }

  // Gives the block its cells. Returns, for each row, whether any of them is not empty.
  std::vector<uint8_t> fill(CellBlock& block, const arrow::csv::BlockParser& parser,
                            const std::vector<int64_t>& lines) const {
    std::vector<uint8_t> is_filled(lines.size());
    for (int32_t place = 0; place < std::ssize(columns_); ++place) {
      const std::optional<size_t> column = columns_[place];
      int64_t row = -1;
      const auto visit = [&](const uint8_t* bytes, uint32_t size, bool /*quoted*/) {
        const std::string_view cell(reinterpret_cast<const char*>(bytes), size);
        if (is_filled[++row] == 0 && !trimmed(cell).empty()) {
          is_filled[row] = 1;
          block.set_line(row, lines[row]);
        }
        if (column) block.set_text(row, *column, cell);
        return arrow::Status::OK();
      };
      check_arrow(parser.VisitColumn(place, visit), builder_.table().path);
    }
    return is_filled;
  }

  void append(CsvChunk chunk) {
    if (chunk.problem.line != 0)
      builder_.refuse_row(lines_ + chunk.problem.line, chunk.problem.text);
    empty_rows_at_end_ = (chunk.has_filled_row ? 0 : empty_rows_at_end_) + chunk.empty_rows_at_end;
    builder_.append(chunk.block.value(), std::exchange(lines_, lines_ + chunk.lines));
  }

  // A thread appends the chunks whose turn has come while the others go on parsing.
  void read_chunks(const std::vector<std::string_view>& texts) {
    std::vector<std::optional<CsvChunk>> parsed(texts.size() + 1);
    std::atomic<size_t> started = 0;
    size_t appended = 0;
    std::mutex turn;
    at::parallel_for(0, std::ssize(texts), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
      for (size_t index = started++; index < texts.size(); index = started++) {
        CsvChunk chunk = parse(texts[index]);
        const std::scoped_lock lock(turn);
        parsed[index] = std::move(chunk);
        for (; parsed[appended]; ++appended) append(std::exchange(parsed[appended], {}).value());
      }
    });
  }

  void parse_pending() {
    if (columns_.empty()) read_header();
    std::vector<std::string_view> texts;
    std::string_view rest = pending_;
    while (const size_t length = whole_rows_in(rest)) {
      texts.push_back(rest.substr(0, length));
      rest.remove_prefix(length);
    }
    read_chunks(texts);
    pending_.erase(0, pending_.size() - rest.size());
    if (pending_.size() > kMostRowBytes) refuse_endless_row();
    file_.drop_pages();
  }

  const MappedFile& file_;
  TableBuilder& builder_;
  CsvDialect dialect_;
  std::optional<InitialSpaceFilter> filter_;
  std::vector<std::optional<size_t>> columns_;
  /// Decoded, and not yet parsed.
  std::string pending_;
  int64_t lines_ = 0;
  int64_t empty_rows_at_end_ = 0;
};

}  // namespace

void read_csv(const MappedFile& file, TableBuilder& builder) { CsvReader(file, builder).read(); }

}  // namespace fulmen::detail
