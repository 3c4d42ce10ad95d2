#pragma once

#include <fulmen/data/chat/answer_finder.h>
#include <fulmen/data/text/tokenizer.h>

namespace fulmen::detail {

/// Makes tokens of chats. Errors are InputErrors that leave out the chat's place.
class ChatEncoder {
 public:
  struct Labelled {
    std::vector<int32_t> ids;
    std::vector<int32_t> labels;
  };

  /// `sources` has a "default". `variables` is an object, for the templates.
  ChatEncoder(Tokenizer& tokenizer, TemplateSources sources, ChatJson variables);

  Labelled encode(const Chat& chat);
  /// What a model is to continue with the chat's last answer, or with the next.
  std::vector<int32_t> encode_prompt(const Chat& chat);
  std::vector<int32_t> answer_end() const { return tokenizer_.encode(usual_.closer()); }
  const TemplateSources& sources() const { return sources_; }
  /// A hash of the templates.
  uint64_t checksum() const;

 private:
  const AnswerFinder& finder_for(const Chat& chat);

  Tokenizer& tokenizer_;
  TemplateSources sources_;
  ChatJson variables_;
  AnswerFinder usual_;
  /// Read when a chat first has tools.
  std::optional<AnswerFinder> for_tools_;
};

}  // namespace fulmen::detail
