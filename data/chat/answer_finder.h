#pragma once

#include <fulmen/data/chat/chat_template.h>

namespace fulmen::detail {

/// Finds the assistant's turns in a rendered chat. The marks of the text say where each turn's own
/// words went. A turn begins before those, where the generation prompt ends, and ends after them,
/// with the token that closes it.
class AnswerFinder {
 public:
  /// In bytes.
  struct Span {
    size_t begin;
    size_t end;
  };

  explicit AnswerFinder(ChatTemplate chat_template);

  const ChatTemplate& chat_template() const { return template_; }
  /// What closes the last answer of a chat, such as "<|im_end|>". Empty if nothing does.
  const std::string& closer() const { return last_closer_; }
  /// What is learned of the whole chat's text, in order. Throws InputError if that is unclear.
  std::vector<Span> answers_in(const Chat& chat, const jinja::Text& text) const;

 private:
  struct Layout;

  void check_nothing_is_lost(const Chat& chat, const Layout& layout) const;
  size_t begin_of(const Chat& chat, size_t turn, const Layout& layout) const;
  size_t end_of(const Chat& chat, size_t turn, const Layout& layout) const;

  ChatTemplate template_;
  /// What follows the user's words in a prompt.
  std::string opener_;
  bool has_generation_prompt_ = false;
  std::string last_closer_;
  /// Of an answer that is not the last.
  std::string middle_closer_;
};

}  // namespace fulmen::detail
