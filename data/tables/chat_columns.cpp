#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/chat/chat.h>
#include <fulmen/data/tables/chat_columns.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr std::array kOfPrompts = {"instruction", "prompt", "question"};
constexpr std::array kOfAnswers = {"output", "completion", "response", "answer"};
constexpr std::array kOfSystem = {"system", "system_prompt"};
constexpr std::array kOfExtras = {"tools", "history"};

// Older data sets have an object of lists for a list of objects.
ChatJson transposed(const ChatJson& lists) {
  ChatJson objects = ChatJson::array();
  for (const auto& [key, list] : lists.items()) {
    if (!list.is_array()) return lists;
    for (size_t place = 0; place < list.size(); ++place) objects[place][key] = list[place];
  }
  return objects;
}

// Empty for an empty cell.
ChatJson list_in(std::string_view cell, std::string_view column) {
  ChatJson list = trimmed(cell).empty() ? ChatJson::array() : parsed_chat_json(cell);
  if (list.is_object()) list = transposed(list);
  if (!list.is_array() && !list.is_null()) {
    throw InputError(fmt::format(
        "the column {} holds {}, which is not a list in JSON. Write it as json.dumps does.",
        quoted_cell(column), quoted_cell(cell)));
  }
  return list;
}

// A prompt or a completion is a text, or a list of turns.
bool add_if_turns(Chat& chat, std::string_view cell) {
  if (!trimmed(cell).starts_with('[')) return false;
  const ChatJson list = parsed_chat_json(cell);
  const auto is_turn = [](const ChatJson& item) {
    return (item.contains("role") && (item.contains("content") || item.contains("tool_calls"))) ||
           (item.contains("from") && item.contains("value"));
  };
  if (!list.is_array() || std::ranges::none_of(list, is_turn)) return false;
  chat.add_turns(list);
  return true;
}

}  // namespace

TableRequest ChatColumns::request(const Named& named, bool needs_answers) {
  TableRequest wanted{.keeps_structures = true};
  const auto add = [&](const std::optional<std::string>& name, const char* option) {
    if (name) wanted.columns.push_back({*name, ColumnKind::text, needs_answers ? option : ""});
  };
  add(named.messages, "data.messages");
  add(named.prompt, "data.prompt");
  add(named.answer, "data.answer");
  for (const Names names : std::initializer_list<Names>{kOfChats, kOfPrompts, kOfAnswers, kOfInputs,
                                                        kOfSystem, kOfExtras}) {
    for (const char* name : names) add(name, "");
  }
  return wanted;
}

std::optional<size_t> ChatColumns::choose(const std::optional<std::string>& named, Names usual,
                                          const char* option) const {
  if (named && table_.find(*named)) return table_.find(*named);
  std::vector<std::string> found;
  std::ranges::copy_if(usual, std::back_inserter(found),
                       [&](const std::string& name) { return table_.find(name).has_value(); });
  if (found.size() > 1) {
    throw OptionError(option,
                      fmt::format("is required, since {} has the columns {}. Set it to one.",
                                  table_.path.string(), fmt::join(found, " and ")));
  }
  return found.empty() ? std::nullopt : table_.find(found.front());
}

ChatColumns::ChatColumns(const Table& table, const Named& named, bool needs_answers)
    : table_(table), needs_answers_(needs_answers) {
  const auto has = [&](const std::string& name) { return table.find(name).has_value(); };
  const bool names_pair = named.prompt || named.answer;
  const bool has_prompts = named.prompt ? has(*named.prompt) : std::ranges::any_of(kOfPrompts, has);
  if (!names_pair || !has_prompts) messages_ = choose(named.messages, kOfChats, "data.messages");
  if (messages_ && !named.messages && has_prompts && std::ranges::any_of(kOfAnswers, has)) {
    throw OptionError("data.messages",
                      fmt::format("or data.prompt is required, since {} has both chats, in '{}', "
                                  "and prompts with answers. Set one to the column to learn from.",
                                  table.path.string(), table.columns[*messages_].name));
  }
  if (messages_) return;
  prompt_ = choose(named.prompt, kOfPrompts, "data.prompt");
  if (!prompt_) prompt_ = table.find("input");
  // In prediction it is known all the same, so that a column such as "context" is not taken for
  // input.
  if (needs_answers || named.answer) answer_ = choose(named.answer, kOfAnswers, "data.answer");
  if (prompt_ && (answer_ || !needs_answers)) return;
  throw OptionError(prompt_ ? "data.answer" : "data.messages",
                    printable(fmt::format(
                        "is required, since fulmen finds no {} among the columns of {}: {:.1000}. "
                        "Set data.messages to a column of chats, or data.prompt and data.answer "
                        "to columns of text.",
                        prompt_ ? "answers" : "chats", table.path.string(),
                        fmt::format("{}", fmt::join(table.header, " | ")))));
}

// Empty also for a column that has another job.
std::string_view ChatColumns::cell(int64_t row, const std::string& name) const {
  const std::optional<size_t> column = table_.find(name);
  if (!column || column == messages_ || column == prompt_ || column == answer_) return {};
  const std::string_view text = table_.text(row, *column);
  return trimmed(text).empty() ? std::string_view() : text;
}

void ChatColumns::add_exchange(Chat& chat, int64_t row) const {
  for (const ChatJson& pair : list_in(cell(row, "history"), "history")) {
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string())
      throw InputError("the column 'history' is not a list of [question, answer]. Make it one.");
    chat.add_turn("user", pair[0].get<std::string>());
    chat.add_turn("assistant", pair[1].get<std::string>());
  }
  std::string prompt(table_.text(row, *prompt_));
  if (!add_if_turns(chat, prompt)) {
    // A column of that name often is the finished text.
    const bool may_hold_inputs = table_.columns[*prompt_].name == "prompt";
    for (const char* name : kOfInputs) {
      const std::string_view input = cell(row, name);
      if (!input.empty() && (!may_hold_inputs || prompt.find(input) == std::string::npos))
        prompt.append(prompt.empty() ? "" : "\n\n").append(input);
    }
    chat.add_turn("user", prompt);
  }
  if (needs_answers_ && !add_if_turns(chat, table_.text(row, *answer_)))
    chat.add_turn("assistant", table_.text(row, *answer_));
}

void ChatColumns::add_system_turn(Chat& chat, int64_t row) const {
  for (const char* name : kOfSystem) {
    const std::string_view text = cell(row, name);
    if (text.empty() || chat.turns.empty()) continue;
    if (!chat.has_role(0, "system")) {
      chat.add_turn("system", text);
      std::rotate(chat.turns.begin(), chat.turns.end() - 1, chat.turns.end());
    } else if (trimmed(chat.text_of(0)) != trimmed(text)) {
      throw InputError(fmt::format(
          "the chat has a system turn, and the column '{}' has another. Keep one of them.", name));
    }
  }
}

Chat ChatColumns::chat_in(int64_t row) const {
  Chat chat;
  if (messages_) {
    chat.add_turns(list_in(table_.text(row, *messages_), table_.columns[*messages_].name));
  } else {
    add_exchange(chat, row);
  }
  add_system_turn(chat, row);
  for (const ChatJson& tool : list_in(cell(row, "tools"), "tools")) {
    chat.tools.push_back(tool.is_string() ? parsed_chat_json(tool.get<std::string>()) : tool);
    if (!chat.tools.back().is_object())
      throw InputError("the column 'tools' is not a list of JSON schemas. Make it one.");
  }
  return chat;
}

}  // namespace fulmen::detail
