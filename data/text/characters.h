#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Characters as Hugging Face's `tokenizers` sees them. A byte that is not UTF-8 reads as U+FFFD.
namespace fulmen::detail {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

/// Removes the first character of a text that is not empty.
int32_t take_character(std::string_view& text);
int32_t take_last_character(std::string_view& text);
/// As `take_character`, but returns its bytes.
std::string_view take_letter(std::string_view& text);
void append_character(int32_t code, std::string& text);
inline bool starts_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) != 0x80; }

/// The versions of Unicode that the tables in `tokenizers` are from.
inline constexpr int kUnicodeOfBert = 8;
inline constexpr int kUnicodeOfNormalForms = 9;
inline constexpr int kNewestUnicode = 16;

bool is_in_unicode(int32_t code, int version);
/// By ICU's mask.
bool is_in_category(int32_t code, uint32_t mask, int unicode_version);
bool is_white_space(int32_t code);
/// As `\w` in a pattern.
bool is_word_character(int32_t code);

std::string_view without_space_before(std::string_view text);
std::string_view without_space_after(std::string_view text);
std::string replaced(std::string_view text, std::string_view old, std::string_view replacement);

/// Byte-level files spell each byte as a printable character.
void append_spelling(std::string_view bytes, std::string& spelling);
/// A token that is spelled otherwise stays as it is.
std::string spelled_bytes(std::string_view spelling);

}  // namespace fulmen::detail
