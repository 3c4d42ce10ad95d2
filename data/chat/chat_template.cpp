#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/data/chat/chat_template.h>

namespace fulmen::detail {
namespace {

jinja::Value value_from(const ChatJson& json, std::optional<int64_t> origin = {}) {
  if (json.is_string()) {
    jinja::Text text(json.get<std::string>());
    if (origin) text.mark(*origin);
    return text;
  }
  if (json.is_array()) {
    jinja::Values items;
    for (const ChatJson& item : json) items.push_back(value_from(item, origin));
    return jinja::Value::list_of(std::move(items));
  }
  if (json.is_object()) {
    jinja::Entries entries;
    for (const auto& [key, item] : json.items())
      entries.emplace_back(key, value_from(item, origin));
    return jinja::Value::dict_of(std::move(entries));
  }
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  return json.is_number() ? jinja::Value(json.get<int64_t>()) : nullptr;
}

}  // namespace

ChatTemplate::ChatTemplate(TemplateSource source, const ChatJson& variables)
    : source_(std::move(source)), variables_{{"documents", nullptr}} {
  for (const auto& [name, value] : variables.items())
    variables_.emplace_back(name, value_from(value));
  try {
    program_ = jinja::parse(source_.text);
  } catch (const jinja::TemplateError& error) {
    refuse(fmt::format("cannot be read at {}", error.what()));
  }
  find_sample();
}

void ChatTemplate::refuse(std::string_view problem) const {
  throw InputError(
      printable(fmt::format("the chat template in {} {}. Correct the chat or the template, or set "
                            "data.chat_template to another.",
                            source_.file.string(), problem)));
}

bool ChatTemplate::accepts(const Chat& chat) const {
  try {
    render(chat, chat.turns.size(), /*adds_generation_prompt=*/false);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

void ChatTemplate::find_sample() {
  for (const char* role : {"user", "assistant", "user", "assistant"}) sample_.add_turn(role, "Yes");
  // Some templates need tools, or a system turn.
  Chat other = sample_;
  if (!accepts(other)) other.tools = ChatJson::array();
  if (!accepts(other))
    other.turns.insert(other.turns.begin(), ChatJson{{"role", "system"}, {"content", "Yes"}});
  if (accepts(other)) sample_ = other;

  const size_t turns = sample_.turns.size();
  const jinja::Text plain = render(sample_, turns, /*adds_generation_prompt=*/false);
  other = sample_;
  for (ChatJson& turn : other.turns)
    turn["content"] = ChatJson::array({ChatJson{{"type", "text"}, {"text", "Yes"}}});
  reads_parts_ = accepts(other) && render(other, turns, false).bytes() == plain.bytes();
}

jinja::Value ChatTemplate::value_of_turn(const Chat& chat, size_t turn) const {
  const std::string role = chat.turns[turn]["role"];
  const bool is_usual = role == "system" || role == "user" || role == "assistant" ||
                        role == "tool" || role == "developer";
  if (!is_usual && source_.text.find(role + "'") == std::string::npos &&
      source_.text.find(role + '"') == std::string::npos) {
    throw InputError(printable(fmt::format(
        "turn {} has the role '{:.40}', which the chat template does not know. Rename it to "
        "system, user, assistant or tool.",
        turn + 1, role)));
  }
  jinja::Entries entries;
  for (const auto& [key, value] : chat.turns[turn].items()) {
    // Beside a call, an empty text may be printed anywhere.
    const bool is_said = (key == "content" || key == "thinking" || key.starts_with("reasoning")) &&
                         (!chat.calls_tools(turn) || !is_empty_text(value));
    const bool is_call = key == "tool_calls";
    const auto origin = is_said || is_call ? std::optional(origin_of(turn, is_call)) : std::nullopt;
    const bool is_joined = key == "content" && value.is_array() && !reads_parts_ &&
                           (role != "tool" || !chat.text_of(turn).empty());
    entries.emplace_back(
        key, is_joined ? value_from(chat.text_of(turn), origin) : value_from(value, origin));
  }
  return jinja::Value::dict_of(std::move(entries));
}

jinja::Text ChatTemplate::render(const Chat& chat, size_t turns,
                                 bool adds_generation_prompt) const {
  try {
    jinja::Values messages;
    for (size_t turn = 0; turn < turns; ++turn) messages.push_back(value_of_turn(chat, turn));
    jinja::Variables variables = variables_;
    variables.emplace_back("messages", jinja::Value::list_of(std::move(messages)));
    variables.emplace_back("tools", value_from(chat.tools));
    variables.emplace_back("add_generation_prompt", adds_generation_prompt);
    return jinja::evaluate(program_, std::move(variables));
  } catch (const jinja::TemplateError& error) {
    refuse(fmt::format("fails at {}", error.what()));
  }
}

}  // namespace fulmen::detail
