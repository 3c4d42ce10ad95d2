#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace fulmen::detail {

struct Character {
  char32_t code = 0;
  /// In bytes; 0 for bytes that are not UTF-8.
  size_t length = 0;
};

/// `text` must not be empty.
Character first_character(std::string_view text);

/// The bytes at the start that are UTF-8.
size_t utf8_length(std::string_view bytes);

/// Without the white space of any script at its ends.
std::string_view trimmed(std::string_view text);
/// In Unicode's form NFC, since macOS and Windows spell "é" differently.
std::string composed(std::string_view text);

/// Makes UTF-8 of any bytes, reversibly. A stray byte becomes U+F700 plus its value.
std::string escape_stray_bytes(std::string_view bytes);
std::string restore_stray_bytes(std::string_view text);

/// Whether a byte-order mark says that the text is UTF-16 or UTF-32.
bool is_wide_text(std::string_view bytes);
/// Whether `decode_text` would leave the bytes as they are.
bool is_plain_text(std::string_view bytes);

/// Gives `take` a text file's content, piece by piece, as UTF-8 with line feeds and no byte-order
/// mark. Without a mark, the bytes are in `encoding`. Throws InputError, which names `source`.
void decode_text(std::string_view bytes, const std::string& source,
                 const std::function<void(std::string_view)>& take,
                 const std::string& encoding = "UTF-8");
std::string decoded_text(std::string_view bytes, const std::string& source);

}  // namespace fulmen::detail
