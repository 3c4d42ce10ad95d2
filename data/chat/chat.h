#pragma once

// For source files only: nlohmann_json is not asked of users.
#include <nlohmann/json.hpp>

namespace fulmen::detail {

/// Templates print keys in the file's order.
using ChatJson = nlohmann::ordered_json;

/// Discarded if the text is not JSON, or is nested too deeply.
ChatJson parsed_chat_json(std::string_view text);
bool is_empty_text(const ChatJson& value);

/// The arguments of `apply_chat_template`. Errors are InputErrors that leave out the place.
struct Chat {
  /// Adds turns as transformers or ShareGPT spells them.
  void add_turns(const ChatJson& list);
  void add_turn(const std::string& role, std::string_view content);

  bool has_role(size_t turn, std::string_view role) const;
  bool calls_tools(size_t turn) const;
  /// An assistant's turn, unless it has OpenAI's `weight` of 0.
  bool is_learned(size_t turn) const;
  /// A list of parts is joined.
  std::string text_of(size_t turn) const;
  /// Some turn that is learned says something.
  bool has_answer() const;
  /// What the user says first.
  std::string opening() const;
  /// The turns before the last answer, or all of them if the chat waits for one.
  size_t prompt_size() const;

  /// Each has a "role".
  std::vector<ChatJson> turns;
  ChatJson tools;
};

}  // namespace fulmen::detail
