#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/text/characters.h>

#include <algorithm>
#include <array>
#include <unicode/uchar.h>
#include <unicode/utf8.h>

namespace fulmen::detail {
namespace {

// A byte stands for itself if it is printable, or else gets the next character from U+0100 on.
constexpr auto kSpellings = [] {
  std::array<int32_t, 256> spellings{};
  int32_t spare = 0x100;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    spellings[byte] = is_printable ? byte : spare++;
  }
  return spellings;
}();

// The characters whose category has changed since.
struct FormerCategory {
  int32_t code;
  int last_version;
  uint32_t mask;
};
constexpr FormerCategory kFormerCategories[] = {
    {0x166D, 9, U_GC_PO_MASK}, {0x1734, 9, U_GC_MN_MASK},  {0x1885, 8, U_GC_LO_MASK},
    {0x1886, 8, U_GC_LO_MASK}, {0x1CF2, 9, U_GC_MC_MASK},  {0x1CF3, 9, U_GC_MC_MASK},
    {0xA9BD, 9, U_GC_MC_MASK}, {0x111C9, 9, U_GC_PO_MASK}, {0x1171E, 9, U_GC_MN_MASK}};

}  // namespace

int32_t take_character(std::string_view& text) {
  const auto byte = static_cast<uint8_t>(text.front());
  const auto [code, length] = byte < 0x80 ? Character{byte, 1} : first_character(text);
  text.remove_prefix(std::max<size_t>(length, 1));
  return length > 0 ? static_cast<int32_t>(code) : 0xFFFD;
}

int32_t take_last_character(std::string_view& text) {
  size_t length = 1;
  while (length < std::min<size_t>(text.size(), 4) && !starts_character(text[text.size() - length]))
    ++length;
  const Character last = first_character(text.substr(text.size() - length));
  text.remove_suffix(last.length == length ? length : 1);
  return last.length == length ? static_cast<int32_t>(last.code) : 0xFFFD;
}

std::string_view take_letter(std::string_view& text) {
  const std::string_view whole = text;
  take_character(text);
  return whole.substr(0, whole.size() - text.size());
}

void append_character(int32_t code, std::string& text) {
  std::array<uint8_t, U8_MAX_LENGTH> bytes{};
  size_t length = 0;
  U8_APPEND_UNSAFE(bytes, length, code);
  for (size_t place = 0; place < length; ++place) text += static_cast<char>(bytes[place]);
}

bool is_in_unicode(int32_t code, int version) {
  if (code < 0x100) return true;
  std::array<uint8_t, U_MAX_VERSION_LENGTH> age{};
  u_charAge(code, age.data());
  return age[0] <= version;
}

bool is_in_category(int32_t code, uint32_t mask, int unicode_version) {
  for (const auto& [changed, last_version, category] : kFormerCategories) {
    if (code == changed && unicode_version <= last_version) return (category & mask) != 0;
  }
  return (U_GET_GC_MASK(code) & mask) != 0 && is_in_unicode(code, unicode_version);
}

bool is_white_space(int32_t code) {
  return code < 0x80 ? code == ' ' || (code >= '\t' && code <= '\r') : u_isUWhiteSpace(code);
}

bool is_word_character(int32_t code) {
  if (!is_in_unicode(code, kNewestUnicode)) return false;
  return u_isUAlphabetic(code) || u_hasBinaryProperty(code, UCHAR_JOIN_CONTROL) ||
         (U_GET_GC_MASK(code) & (U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK)) != 0;
}

std::string_view without_space_before(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_white_space(take_character(rest));)
    text = rest;
  return text;
}

std::string_view without_space_after(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_white_space(take_last_character(rest));)
    text = rest;
  return text;
}

std::string replaced(std::string_view text, std::string_view old, std::string_view replacement) {
  std::string result;
  for (size_t place = 0; !old.empty() && (place = text.find(old)) != std::string_view::npos;) {
    result.append(text.substr(0, place)).append(replacement);
    text.remove_prefix(place + old.size());
  }
  return result.append(text);
}

void append_spelling(std::string_view bytes, std::string& spelling) {
  for (const char byte : bytes) {
    const int32_t code = kSpellings[static_cast<uint8_t>(byte)];
    if (code >= 0x80) spelling += static_cast<char>(0xC0 + code / 0x40);
    spelling += static_cast<char>(code >= 0x80 ? 0x80 + code % 0x40 : code);
  }
}

std::string spelled_bytes(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const auto* found = std::ranges::find(kSpellings, take_character(rest));
    if (found == kSpellings.end()) return std::string(spelling);
    bytes += static_cast<char>(found - kSpellings.begin());
  }
  return bytes;
}

}  // namespace fulmen::detail
