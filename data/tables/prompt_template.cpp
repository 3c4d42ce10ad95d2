#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/chat_columns.h>
#include <fulmen/data/tables/prompt_template.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

bool could_name_column(std::string_view name) {
  return !trimmed(name).empty() && name.find_first_of("{\"':,\n") == std::string_view::npos &&
         name.find_first_not_of("0123456789.") != std::string_view::npos;
}

// As in \boxed{answer}.
bool ends_with_latex_command(std::string_view text) {
  const size_t end = text.size();
  while (!text.empty() && std::isalpha(static_cast<uint8_t>(text.back())) != 0)
    text.remove_suffix(1);
  // A single letter is rather a line break that a shell has left as it was typed.
  return text.ends_with('\\') && end - text.size() > 1;
}

[[noreturn]] void refuse_prompt_template(const std::string& problem) {
  throw OptionError("data.prompt_template", printable(problem));
}

}  // namespace

PromptTemplate::PromptTemplate(const std::string& text, std::string prompt, std::string answer,
                               std::vector<std::string> not_filled)
    : text_(text),
      prompt_(std::move(prompt)),
      answer_(std::move(answer)),
      not_filled_(std::move(not_filled)) {
  for (size_t open = 0; (open = text.find('{', open)) != std::string::npos; ++open) {
    const size_t close = text.find('}', open);
    if (close == std::string::npos) break;
    const std::string name = text.substr(open + 1, close - open - 1);
    if (name == "prompt") {
      fields_.push_back({open, close + 1, prompt_});
    } else if (could_name_column(name) && std::ranges::count(not_filled_, name) == 0 &&
               !ends_with_latex_command(std::string_view(text).substr(0, open))) {
      if (lowercase(trimmed(name)) == lowercase(answer_)) {
        refuse_prompt_template(fmt::format(
            "has {{{}}}, which would give the answer away. End the template before the answer; or "
            "if the braces are meant as text, list the name in data.not_filled.",
            name));
      }
      fields_.push_back({open, close + 1, name});
    }
  }
  if (fields_.empty()) refuse_prompt_template("has no {prompt}. Put it where the prompt goes.");
}

bool PromptTemplate::fills(const std::string& column) const {
  return std::ranges::count(fields_, column, &Field::column) > 0;
}

// Beside the prompt, a name that is no column may be meant as text.
bool PromptTemplate::is_required(const std::string& column) const {
  return !fills(prompt_) || required_.find("{" + column + "}") != std::string::npos;
}

std::vector<std::string> PromptTemplate::unused_inputs() const {
  std::vector<std::string> names;
  const auto is_instruction = [](const Field& field) {
    return lowercase(field.column) == "instruction";
  };
  if (std::ranges::none_of(fields_, is_instruction)) return names;
  for (const char* name : ChatColumns::kOfInputs) {
    const auto is_named = [&](const std::string& other) { return lowercase(other) == name; };
    if (std::ranges::none_of(fields_, is_named, &Field::column) && !is_named(answer_) &&
        std::ranges::none_of(not_filled_, is_named))
      names.emplace_back(name);
  }
  return names;
}

std::vector<TableRequest::Wanted> PromptTemplate::wanted() const {
  std::vector<TableRequest::Wanted> columns;
  if (fills(prompt_)) columns.push_back({prompt_, ColumnKind::text, "data.prompt"});
  for (const Field& field : fields_) {
    if (std::ranges::count(columns, field.column, &TableRequest::Wanted::name) == 0) {
      columns.push_back({field.column, ColumnKind::text,
                         is_required(field.column) ? "data.prompt_template" : ""});
    }
  }
  for (const std::string& name : unused_inputs()) columns.push_back({name, ColumnKind::text});
  return columns;
}

// From here on, the name is text in every file.
void PromptTemplate::check_text(const std::string& name, const Table& table) {
  std::vector<std::string> candidates = table.header;
  candidates.emplace_back("prompt");
  const std::string guess = name.size() > 2 ? did_you_mean(name, candidates) : "";
  if (!guess.empty() || std::ranges::count(ChatColumns::kOfInputs, name) > 0) {
    refuse_prompt_template(fmt::format(
        "has {{{}}}, but {} has no such column. {} If the braces are meant as text, list the name "
        "in data.not_filled.",
        name, table.path.string(), guess.empty() ? "Add it." : guess));
  }
  note(printable(fmt::format("note: {} has no column '{}', so {{{}}} in the prompt stays as text.",
                             table.path.string(), name, name)));
  std::erase_if(fields_, [&](const Field& field) { return field.column == name; });
}

std::vector<std::string> PromptTemplate::bind(const Table& table) {
  std::vector<std::string> columns;
  for (const TableRequest::Wanted& column : wanted()) {
    const std::string& name = column.name;
    const std::optional<size_t> place = table.find(name);
    if (fills(name) && place) {
      columns.push_back(name);
      if (name != prompt_ && !is_required(name)) required_ += "{" + name + "}";
    } else if (fills(name)) {
      check_text(name, table);
    } else if (place && std::ranges::any_of(table.columns[*place].values, [](const auto& cell) {
                 return !trimmed(cell).empty();
               })) {
      refuse_prompt_template(fmt::format(
          "leaves out the column '{0}' of {1}. Put {{{0}}} where it goes, or use ChatData, which "
          "adds it to the instruction. To leave it out, list it in data.not_filled.",
          name, table.path.string()));
    }
  }
  return columns;
}

std::string PromptTemplate::filled(const Table& table, int64_t row) const {
  std::string text;
  size_t done = 0;
  for (const Field& field : fields_) {
    text.append(text_, done, field.begin - done);
    text += table.text(row, table.find(field.column).value());
    done = field.end;
  }
  return text.append(text_, done);
}

std::string PromptTemplate::cells(const Table& table, int64_t row) const {
  std::string text;
  for (const TableRequest::Wanted& column : wanted()) {
    const std::optional<size_t> place = table.find(column.name);
    if (place && !table.text(row, *place).empty())
      text.append(text.empty() ? "" : "\n").append(table.text(row, *place));
  }
  return text;
}

}  // namespace fulmen::detail
