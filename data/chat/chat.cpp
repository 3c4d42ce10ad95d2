#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/chat/chat.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

std::string usual_role(const std::string& given) {
  static const std::map<std::string, std::string> kRoles = {
      {"system", "system"},         {"user", "user"},           {"human", "user"},
      {"gpt", "assistant"},         {"assistant", "assistant"}, {"chatgpt", "assistant"},
      {"bard", "assistant"},        {"bing", "assistant"},      {"bot", "assistant"},
      {"model", "assistant"},       {"ai", "assistant"},        {"observation", "tool"},
      {"function_response", "tool"}};
  const auto found = kRoles.find(lowercase(trimmed(given)));
  return found != kRoles.end() ? found->second : given;
}

// Some files hold JSON as text within JSON.
ChatJson unwrapped(const ChatJson& value) {
  return value.is_string() ? parsed_chat_json(value.get_ref<const std::string&>()) : value;
}

bool is_text_part(const ChatJson& part) {
  return part.is_object() && part.value("type", ChatJson("text")) == "text" &&
         part.contains("text") && part["text"].is_string();
}

[[noreturn]] void refuse_turn(size_t index, std::string_view problem) {
  throw InputError(fmt::format("turn {} {}", index + 1, problem));
}

// ShareGPT gives a call a role of its own.
ChatJson turn_that_calls(const ChatJson& content, size_t index) {
  const ChatJson given = unwrapped(content);
  if (!given.is_structured())
    refuse_turn(index, "is a function_call that is not JSON. Correct it.");
  ChatJson calls = ChatJson::array();
  for (const ChatJson& call : given.is_array() ? given : ChatJson::array({given}))
    calls.push_back({{"type", "function"}, {"function", call}});
  return {{"role", "assistant"}, {"content", ""}, {"tool_calls", calls}};
}

void check_content(ChatJson& turn, size_t index) {
  if (!turn.contains("content") || turn["content"].is_null()) {
    if (turn.contains("tool_calls")) return;
    if (!turn.contains("content") || turn["role"] != "assistant")
      refuse_turn(index, "has no 'content' or 'value'. Give it its text.");
    turn["content"] = "";
  }
  ChatJson& content = turn["content"];
  if (content.is_number()) content = content.dump();
  if (content.is_string() || turn["role"] == "tool" || turn["role"] == "ipython") return;
  if (!content.is_array() || !std::ranges::all_of(content, is_text_part))
    refuse_turn(index, "has content that is not text, such as a picture. Keep only text.");
}

// Data sets give each turn the keys of all the others, and templates ask only whether a key is
// there.
ChatJson with_usual_keys(const ChatJson& given) {
  ChatJson turn = ChatJson::object();
  if (!given.is_object()) return turn;
  for (const auto& [key, value] : given.items()) {
    if (key == "from" && !given.contains("role")) {
      turn["role"] = value;
    } else if (key == "content" || (key == "value" && !given.contains("content"))) {
      turn["content"] = value;
    } else if (key == "tool_calls") {
      if (!is_empty_text(value) && !unwrapped(value).empty()) turn[key] = unwrapped(value);
    } else if (!value.is_null()) {
      turn[key] = value;
    }
  }
  return turn;
}

ChatJson usual_turn(const ChatJson& given, size_t index) {
  ChatJson turn = with_usual_keys(given);
  if (!turn["role"].is_string())
    refuse_turn(index,
                R"(has no 'role' or 'from'. Write it as {"role": "user", "content": "..."}.)");
  if (turn["role"] == "function_call") return turn_that_calls(turn["content"], index);
  if (turn.contains("function_call"))
    refuse_turn(index, "has a 'function_call', which templates ignore. Write it as 'tool_calls'.");
  turn["role"] = usual_role(turn["role"]);
  check_content(turn, index);
  return turn;
}

}  // namespace

ChatJson parsed_chat_json(std::string_view text) {
  // Copying or printing a value recurses.
  bool is_too_deep = false;
  const auto limit_depth = [&](int depth, ChatJson::parse_event_t /*event*/, ChatJson& /*value*/) {
    is_too_deep = is_too_deep || depth > 64;
    return !is_too_deep;
  };
  ChatJson value = ChatJson::parse(text, limit_depth, /*allow_exceptions=*/false);
  return is_too_deep ? ChatJson(ChatJson::value_t::discarded) : value;
}

bool is_empty_text(const ChatJson& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

void Chat::add_turns(const ChatJson& list) {
  for (size_t index = 0; index < list.size(); ++index) {
    const ChatJson& turn = list[index];
    turns.push_back(turn.is_string() ? usual_turn(unwrapped(turn), index)
                                     : usual_turn(turn, index));
  }
}

void Chat::add_turn(const std::string& role, std::string_view content) {
  turns.push_back({{"role", role}, {"content", content}});
}

bool Chat::has_role(size_t turn, std::string_view role) const {
  return turns[turn]["role"].get_ref<const std::string&>() == role;
}

bool Chat::calls_tools(size_t turn) const { return turns[turn].contains("tool_calls"); }

bool Chat::is_learned(size_t turn) const {
  return has_role(turn, "assistant") && turns[turn].value("weight", ChatJson(1)) != 0;
}

std::string Chat::text_of(size_t turn) const {
  const auto content = turns[turn].find("content");
  if (content == turns[turn].end()) return {};
  if (content->is_string()) return *content;
  std::string text;
  for (const ChatJson& part : *content) {
    if (is_text_part(part)) text += part["text"].get_ref<const std::string&>();
  }
  return text;
}

bool Chat::has_answer() const {
  for (size_t turn = 0; turn < turns.size(); ++turn) {
    if (is_learned(turn) && (calls_tools(turn) || !trimmed(text_of(turn)).empty())) return true;
  }
  return false;
}

std::string Chat::opening() const {
  for (size_t turn = 0; turn < turns.size(); ++turn) {
    if (has_role(turn, "user")) return text_of(turn);
  }
  return turns.empty() ? "" : text_of(0);
}

size_t Chat::prompt_size() const {
  const bool is_answered = !turns.empty() && has_role(turns.size() - 1, "assistant");
  return turns.size() - (is_answered ? 1 : 0);
}

}  // namespace fulmen::detail
