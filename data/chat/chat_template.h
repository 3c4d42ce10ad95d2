#pragma once

#include <fulmen/data/chat/chat.h>
#include <fulmen/data/chat/evaluator.h>
#include <fulmen/data/chat/template_files.h>

namespace fulmen::detail {

/// Turns a chat into text, as `apply_chat_template` does.
class ChatTemplate {
 public:
  /// `variables` is an object with the special tokens and the user's arguments.
  ChatTemplate(TemplateSource source, const ChatJson& variables);

  /// The first `turns` of the chat. Throws InputError, which leaves out the chat's place.
  jinja::Text render(const Chat& chat, size_t turns, bool adds_generation_prompt) const;
  /// Two questions with their answers, which show how the template writes a turn.
  const Chat& sample() const { return sample_; }
  bool has_generation_tags() const { return program_.has_generation; }

  /// The origin of a mark in the rendered text: what a turn says, or else the tools that it calls.
  static int64_t origin_of(size_t turn, bool is_call) {
    return static_cast<int64_t>(2 * turn) + (is_call ? 1 : 0);
  }
  static size_t turn_of(const jinja::Text::Mark& mark) { return mark.origin / 2; }

  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  jinja::Value value_of_turn(const Chat& chat, size_t turn) const;
  bool accepts(const Chat& chat) const;
  void find_sample();

  TemplateSource source_;
  jinja::Program program_;
  jinja::Variables variables_;
  Chat sample_;
  /// Otherwise a list of text parts is joined for it, or it would print the list or drop it.
  bool reads_parts_ = true;
};

}  // namespace fulmen::detail
