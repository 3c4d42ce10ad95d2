#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/column_patterns.h>
#include <fulmen/data/tables/spellings.h>
#include <fulmen/data/tables/table_builder.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

namespace fulmen::detail {
namespace {

constexpr size_t kMostCategories = 100'000;
constexpr std::string_view kEncodingAdvice =
    "Save the file as UTF-8, or set data.encoding: Excel's plain CSV is often windows-1252.";

bool is_utf8_text(std::string_view text) { return utf8_length(text) == text.size(); }

// A few words among many numbers are slips, or stand for a missing value.
bool holds_numbers(const CellCounts& counts, const std::deque<std::string>& words) {
  if (counts.typed > 0 && counts.typed == counts.numbers + counts.words) return false;
  // As in a survey's 0, 1, 2 and 3+.
  const auto is_bound = [](const std::string& word) {
    return (word.ends_with('+') && parse_number(word.substr(0, word.size() - 1))) ||
           (word.find_first_of("<>") == 0 && parse_number(word.substr(1)));
  };
  if (counts.words > 0 && std::ranges::all_of(words, is_bound)) return false;
  return counts.numbers >= counts.words || (words.size() <= 3 && counts.numbers >= 10) ||
         2 * std::ranges::count_if(words, is_decorated_number) > std::ssize(words);
}

void read_any_format(const std::filesystem::path& path, TableBuilder& builder) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  const std::string ending = lowercase(path.extension().string());
  const bool is_json = ending == ".jsonl" || ending == ".json" || ending == ".ndjson";
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\xD0\xCF\x11\xE0") ||
      bytes.starts_with("\x1F\x8B")) {
    throw InputError(fmt::format(
        "{}: is a workbook or a compressed archive. Save the sheet as CSV, or unpack the file.",
        path.string()));
  }
  if (ending == ".parquet" || (bytes.starts_with("PAR1") && bytes.ends_with("PAR1"))) {
    read_parquet(builder);
  } else {
    (is_json || bytes.starts_with("{\"") ? read_json : read_csv)(file, builder);
  }
}

}  // namespace

TableBuilder::TableBuilder(const std::filesystem::path& path, const TableFormatOptions& format,
                           const TableRequest& request)
    : format_(format), request_(request) {
  table_.path = path;
}

TableBuilder::TableBuilder(const TableFormatOptions& format, const TableRequest& request)
    : TableBuilder("the input", format, request) {
  table_.is_in_memory = true;
}

// "Species" serves for "species", unless the file has that too.
std::vector<std::string> TableBuilder::respelled(std::vector<std::string> names) const {
  const std::unordered_set<std::string> given(names.begin(), names.end());
  for (size_t place = 0; place < names.size(); ++place) {
    // Zeros are the other half of UTF-16 that has no byte-order mark.
    if (!is_utf8_text(names[place]) || names[place].find('\0') != std::string::npos) {
      throw InputError(fmt::format("{}: the column name {} is not UTF-8 text. {}",
                                   table_.path.string(), quoted_cell(names[place]),
                                   kEncodingAdvice));
    }
    names[place] = composed(trimmed(names[place]));
    if (!names[place].empty()) continue;
    // Each time that pandas reads and saves a table, it gets another index.
    std::string name = fmt::format("Unnamed: {}", place);
    while (given.contains(name)) name += ".1";
    names[place] = name;
  }
  const ValueIndex index_of(names);
  std::vector<bool> is_named(names.size());
  for (const TableRequest::Wanted& wanted : request_.columns) {
    const int32_t place = index_of(wanted.name);
    if (place >= 0 && (!is_named[place] || names[place] == wanted.name)) {
      names[place] = wanted.name;
      is_named[place] = true;
    } else if (!wanted.option.empty()) {
      constexpr ptrdiff_t kMostListed = 100;
      const std::vector listed(names.begin(),
                               names.begin() + std::min(std::ssize(names), kMostListed));
      const std::string guess = advice_for(names, did_you_mean(wanted.name, names));
      const std::string present = fmt::format("{}", fmt::join(listed, " | "));
      const std::string advice =
          !table_.is_in_memory ? fmt::format(
                                     "Its header has: {:.1000}. If that is not the header, add "
                                     "one, or set data.skip_rows or data.delimiter.",
                                     present)
                               : fmt::format(
                                     "It has: {:.1000}. Add the column, with std::nullopt if "
                                     "its value is missing.",
                                     present);
      throw OptionError(wanted.option, printable(fmt::format(
                                           "needs the column '{}', which {} lacks. {}", wanted.name,
                                           table_.path.string(), guess.empty() ? advice : guess)));
    }
  }
  return names;
}

std::vector<std::optional<size_t>> TableBuilder::set_header(
    const std::vector<std::string>& header,
    const std::unordered_map<std::string, ColumnKind>& declared) {
  const std::vector<std::string> names = respelled(header);
  const Table earlier = std::exchange(table_, {});
  table_.path = earlier.path;
  table_.is_in_memory = earlier.is_in_memory;
  table_.header = names;
  std::unordered_map<std::string, ColumnKind> kinds;
  for (const TableRequest::Wanted& wanted : request_.columns)
    kinds.emplace(wanted.name, wanted.kind);
  std::vector<std::optional<size_t>> columns(names.size());
  for (size_t place = 0; place < names.size(); ++place) {
    const std::string& name = names[place];
    const bool is_wanted = kinds.contains(name);
    ColumnKind kind = is_wanted ? kinds.at(name) : request_.others;
    if (kind == ColumnKind::infer && declared.contains(header[place]) &&
        (!is_wanted || declared.at(header[place]) != ColumnKind::skip))
      kind = declared.at(header[place]);
    if (kind == ColumnKind::skip) continue;
    columns[place] = table_.columns.size();
    if (!table_.add_column({name, kind})) {
      throw InputError(fmt::format("{}: two columns are named {}. Rename one, or drop both.",
                                   table_.path.string(), quoted_cell(name)));
    }
  }
  counts_.assign(table_.columns.size(), {});
  dictionaries_.clear();
  dictionaries_.resize(table_.columns.size());
  return columns;
}

void TableBuilder::refuse_row(int64_t line, std::string_view problem) const {
  throw InputError(fmt::format("{}: {}", table_.place_of_line(line), problem));
}

std::string TableBuilder::advice_for(const std::vector<std::string>& names,
                                     std::string usual) const {
  for (const std::string& name : names) {
    if (request_.advice_by_column.contains(name)) return request_.advice_by_column.at(name);
  }
  return usual;
}

void TableBuilder::refuse(size_t column, const CellCounts::Example& cell,
                          std::string_view problem) const {
  refuse_row(cell.line,
             fmt::format("the column {} holds {}{}", quoted_cell(table_.columns[column].name),
                         quoted_cell(cell.text), problem));
}

void TableBuilder::check_encoding(CellBlock& block, int64_t lines_before) const {
  for (size_t column = 0; column < block.columns_.size(); ++column) {
    const auto check = [&](const auto& texts) {
      const auto bad = std::ranges::find_if_not(texts, is_utf8_text);
      if (bad == texts.end()) return;
      int64_t row = 0;
      while (block.cell(row, column) != static_cast<double>(bad - texts.begin())) ++row;
      refuse(column, {block.example(row, {}).line + lines_before, *bad},
             fmt::format(", which is not UTF-8 text. {}",
                         table_.is_in_memory ? "Convert it." : kEncodingAdvice));
    };
    check(block.columns_[column].words.texts());
    check(block.columns_[column].texts);
  }
}

std::vector<double> TableBuilder::merge_values(size_t column, CellBlock::ColumnPart& part) {
  Column& own = table_.columns[column];
  std::vector<double> codes;
  for (std::string& text : part.texts) {
    codes.push_back(static_cast<double>(own.values.size()));
    own.values.push_back(std::move(text));
  }
  for (const std::string& word : part.words.texts()) {
    if (dictionaries_[column].texts().size() > kMostCategories) {
      own.has_too_many = true;
      return {};
    }
    codes.push_back(dictionaries_[column].add(composed(word)));
  }
  // Words beside numbers are refused, or read again.
  return part.counts.numbers == 0 ? codes : std::vector<double>();
}

void TableBuilder::place_markers(CellBlock& block, size_t column) {
  CellCounts& counts = counts_[column];
  for (const auto& [row, marker] : block.columns_[column].markers) {
    if (counts.words > 0 && counts.numbers == 0) {
      block.cell(row, column) = dictionaries_[column].add(marker);
    } else {
      counts.has_lost_marker = true;
    }
  }
}

void TableBuilder::append(CellBlock& block, int64_t lines_before) {
  check_encoding(block, lines_before);
  const size_t width = table_.columns.size();
  const int64_t rows = block.rows_;
  for (size_t column = 0; column < width; ++column) {
    counts_[column].add(block.columns_[column].counts, lines_before);
    const std::vector<double> codes = merge_values(column, block.columns_[column]);
    for (int64_t row = 0; row < rows && !codes.empty(); ++row) {
      double& cell = block.cell(row, column);
      if (!std::isnan(cell)) cell = codes[static_cast<size_t>(cell)];
    }
    place_markers(block, column);
  }
  for (int64_t row = 0; row < rows; ++row) {
    block.cell(row, width) += static_cast<double>(lines_before);
    if (!std::isnan(block.cell(row, width))) table_.append({&block.cell(row, 0), width + 1});
  }
}

void TableBuilder::check_numbers(size_t column) const {
  const CellCounts& counts = counts_[column];
  if (counts.first_infinite.line != 0) {
    refuse(column, counts.first_infinite,
           ", which cannot be computed with. Correct it, or add it to data.na_values.");
  }
  if (counts.words == 0) return;
  const std::string cure =
      is_decorated_number(counts.first_word.text)
          ? "Set data.thousands or data.decimal if it has such marks, and remove any other symbol."
          : "Correct it, or add it to data.na_values if it means that the value is missing.";
  const std::string more =
      counts.words > 1 ? fmt::format(" {} more of its cells are none.", counts.words - 1) : "";
  const Column& own = table_.columns[column];
  const auto is_the_target = [&](const TableRequest::Wanted& wanted) {
    return wanted.name == own.name && wanted.option == "data.target";
  };
  const std::string_view other_cure =
      std::ranges::any_of(request_.columns, is_the_target)
          ? " If the column holds classes, set data.task to classification."
          : " If the column is not one of numbers, list it in data.categorical or data.drop.";
  refuse(column, counts.first_word,
         fmt::format(", which is no number.{} {}{}", more, cure,
                     own.kind == ColumnKind::infer ? other_cure : ""));
}

void TableBuilder::check_decimal_marks() const {
  bool has_commas = false;
  bool has_points = false;
  for (size_t column = 0; column < counts_.size(); ++column) {
    if (table_.columns[column].kind != ColumnKind::number) continue;
    has_commas = has_commas || counts_[column].comma.is_certain;
    has_points = has_points || counts_[column].point.is_certain;
  }
  for (size_t column = 0; column < counts_.size(); ++column) {
    if (table_.columns[column].kind != ColumnKind::number) continue;
    const auto& [point, comma] = std::pair(counts_[column].point, counts_[column].comma);
    if (point.first.line != 0 && comma.first.line != 0) {
      refuse(column,
             std::max(point.first, comma.first, [](auto& a, auto& b) { return a.line < b.line; }),
             fmt::format(
                 ", and {} further up. Use one decimal mark, or set data.thousands.",
                 quoted_cell((point.first.line < comma.first.line ? point : comma).first.text)));
    }
    const auto refuse_as_ambiguous = [&](const CellCounts::Example& cell, char mark) {
      refuse(column, cell,
             fmt::format(", where '{0}' may be the decimal mark or may separate thousands. Set "
                         "data.decimal or data.thousands to '{0}'.",
                         mark));
    };
    if (comma.first.line != 0 && !comma.is_certain && (!has_commas || has_points))
      refuse_as_ambiguous(comma.first, ',');
    if (point.first.line != 0 && !point.is_certain &&
        (has_commas || (has_semicolons && !has_points)))
      refuse_as_ambiguous(point.first, '.');
  }
}

std::vector<TableRequest::Wanted> TableBuilder::finish() {
  std::vector<TableRequest::Wanted> to_read_again;
  for (size_t index = 0; index < counts_.size(); ++index) {
    Column& column = table_.columns[index];
    const std::deque<std::string>& words = dictionaries_[index].texts();
    if (column.kind == ColumnKind::text) continue;
    if (column.kind == ColumnKind::number ||
        (column.kind == ColumnKind::infer && holds_numbers(counts_[index], words))) {
      check_numbers(index);
      column.kind = ColumnKind::number;
      continue;
    }
    if ((counts_[index].numbers > 0 || counts_[index].has_lost_marker) && !column.has_too_many)
      to_read_again.push_back({column.name, ColumnKind::category});
    column.has_na = counts_[index].has_na;
    column.is_typed = counts_[index].typed > 0;
    column.kind = ColumnKind::category;
    column.values.assign(words.begin(), words.end());
  }
  check_decimal_marks();
  return to_read_again;
}

Table read_table(const std::filesystem::path& path, const TableFormatOptions& format,
                 TableRequest request) {
  while (true) {
    TableBuilder builder(path, format, request);
    read_any_format(path, builder);
    const std::vector<TableRequest::Wanted> categories = builder.finish();
    if (builder.table().size() == 0)
      throw InputError(fmt::format("{}: has no rows of data. Add some.", path.string()));
    if (categories.empty()) {
      Table table = builder.take();
      if (format.totals != "keep") table.totals_row = first_row_of_totals(table);
      if (format.totals == "drop" && table.totals_row)
        table.truncate(std::exchange(table.totals_row, std::nullopt).value());
      return table;
    }
    request.columns.insert(request.columns.begin(), categories.begin(), categories.end());
  }
}

}  // namespace fulmen::detail
