#include <fmt/ranges.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

#include <charconv>
#include <unicode/unistr.h>

namespace fulmen::detail {
namespace {

using TokenTexts = std::vector<std::string>;
using DecoderStep = std::function<void(TokenTexts& tokens)>;

std::string joined_tokens(const TokenTexts& tokens, std::string_view separator = "") {
  return fmt::to_string(fmt::join(tokens, separator));
}

// Takes out the spaces that WordPiece puts before punctuation and English contractions.
std::string cleaned_up(std::string text) {
  for (const std::string_view spaced :
       {" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"})
    text = replaced(text, spaced, trimmed(spaced));
  return text;
}

void decode_byte_level(TokenTexts& tokens) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += spelled_bytes(token);
  tokens.assign(1, "");
  icu::UnicodeString::fromUTF8(bytes).toUTF8String(tokens.front());
}

void decode_byte_tokens(TokenTexts& tokens) {
  TokenTexts result;
  std::string bytes;
  const auto flush = [&] {
    if (utf8_length(bytes) < bytes.size()) {
      result.insert(result.end(), bytes.size(), std::string(kReplacementCharacter));
    } else if (!bytes.empty()) {
      result.push_back(bytes);
    }
    bytes.clear();
  };
  for (const std::string& token : tokens) {
    uint8_t byte = 0;
    if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
      bytes += static_cast<char>(byte);
    } else {
      flush();
      result.push_back(token);
    }
  }
  flush();
  tokens = std::move(result);
}

// `change` gets a token, and whether it is the first and the last.
template <class Change>
DecoderStep for_each_token(const Change& change) {
  return [change](TokenTexts& tokens) {
    for (std::string& token : tokens)
      token = change(token, &token == &tokens.front(), &token == &tokens.back());
  };
}

DecoderStep word_piece_decoder(const std::string& prefix, bool cleans_up) {
  return for_each_token([=](std::string token, bool is_first, bool /*is_last*/) {
    if (!is_first) token = token.starts_with(prefix) ? token.substr(prefix.size()) : " " + token;
    return cleans_up ? replaced(cleaned_up(token), " do not", " don't") : token;
  });
}

DecoderStep strip_decoder(const std::string& letter, int before, int after) {
  return for_each_token([=](std::string_view token, bool /*is_first*/, bool /*is_last*/) {
    for (int count = 0; count < before && token.starts_with(letter); ++count)
      token.remove_prefix(letter.size());
    for (int count = 0; count < after && token.ends_with(letter); ++count)
      token.remove_suffix(letter.size());
    return std::string(token);
  });
}

DecoderStep decoder_of(const Json& step) {
  const auto text = [&](const char* key) { return step.at(key).get<std::string>(); };
  const std::string type = text("type");
  if (type == "ByteLevel") return decode_byte_level;
  if (type == "ByteFallback") return decode_byte_tokens;
  if (type == "Fuse") return [](TokenTexts& tokens) { tokens = {joined_tokens(tokens)}; };
  if (type == "WordPiece") return word_piece_decoder(text("prefix"), is_set(step, "cleanup"));
  if (type == "Strip") return strip_decoder(text("content"), step.at("start"), step.at("stop"));
  if (type == "Metaspace") {
    return for_each_token(
        [mark = text("replacement"), was_prepended = text("prepend_scheme") != "never"](
            std::string_view token, bool is_first, bool /*is_last*/) {
          return replaced(token, mark, is_first && was_prepended ? "" : " ");
        });
  }
  if (type == "BPEDecoder") {
    return for_each_token(
        [suffix = text("suffix")](std::string_view token, bool /*is_first*/, bool is_last) {
          return replaced(token, suffix, is_last ? "" : " ");
        });
  }
  return for_each_token([pattern = pattern_of(step), content = text("content")](
                            std::string_view token, bool /*is_first*/, bool /*is_last*/) {
    return pattern.replace(token, content);
  });
}

}  // namespace

TokenDecoder make_decoder(const TokenizerSpec& spec) {
  std::vector<DecoderStep> steps;
  std::ranges::transform(spec.decoder, std::back_inserter(steps), decoder_of);
  return [steps, cleans_up = spec.cleans_up_spaces](TokenTexts tokens) {
    for (const DecoderStep& step : steps) step(tokens);
    const std::string text = joined_tokens(tokens, steps.empty() ? " " : "");
    return cleans_up ? cleaned_up(text) : text;
  };
}

}  // namespace fulmen::detail
