#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/error.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <iconv.h>
#include <utility>

namespace fulmen::detail {
namespace {

using namespace std::string_view_literals;

constexpr char32_t kStrayBase = 0xF700;
constexpr size_t kPieceSize = size_t{1} << 16U;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

struct WideEncoding {
  std::string_view mark;
  const char* name;
};
// UTF-32LE's mark starts with UTF-16LE's.
constexpr WideEncoding kWideEncodings[] = {{"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                           {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                           {"\xFF\xFE", "UTF-16LE"},
                                           {"\xFE\xFF", "UTF-16BE"}};

const WideEncoding* wide_encoding_of(std::string_view bytes) {
  const auto* found = std::ranges::find_if(
      kWideEncodings, [&](const WideEncoding& wide) { return bytes.starts_with(wide.mark); });
  return found != std::end(kWideEncodings) ? found : nullptr;
}

bool stands_for_stray_byte(char32_t code) {
  return code >= kStrayBase + 0x80 && code <= kStrayBase + 0xFF;
}

void convert_to_utf8(std::string_view bytes, const WideEncoding& wide, const std::string& source,
                     const std::function<void(std::string_view)>& take) {
  iconv_t converter = iconv_open("UTF-8", wide.name);
  if (std::bit_cast<intptr_t>(converter) == -1)
    throw InputError(
        fmt::format("{}: this system cannot read {}. Save it as UTF-8.", source, wide.name));
  const auto close = c10::make_scope_exit([&] { iconv_close(converter); });
  // iconv only reads through this pointer.
  char* next = const_cast<char*>(bytes.data()) + wide.mark.size();
  size_t left = bytes.size() - wide.mark.size();
  std::string piece(kPieceSize, '\0');
  while (left > 0) {
    char* end = piece.data();
    size_t room = piece.size();
    if (std::cmp_equal(iconv(converter, &next, &left, &end, &room), SIZE_MAX) && errno != E2BIG) {
      throw InputError(
          fmt::format("{}: starts as {}, but is cut or damaged at byte {}. Save it again.", source,
                      wide.name, bytes.size() - left));
    }
    take({piece.data(), end});
  }
}

}  // namespace

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  char32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if ((byte & 0xC0U) != 0x80U) return {};
    code = code << 6U | (byte & 0x3FU);
  }
  constexpr char32_t kLowest[] = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kLowest[length - 2] || code > 0x10FFFF || surrogate) return {};
  return {code, length};
}

std::string escape_stray_bytes(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [code, length] = first_character(bytes);
    if (length > 0 && !stands_for_stray_byte(code)) {
      text += bytes.substr(0, length);
      bytes.remove_prefix(length);
      continue;
    }
    const char32_t escaped = kStrayBase + static_cast<unsigned char>(bytes.front());
    text += {'\xEF', static_cast<char>(0x80U | (escaped >> 6U & 0x3FU)),
             static_cast<char>(0x80U | (escaped & 0x3FU))};
    bytes.remove_prefix(1);
  }
  return text;
}

std::string restore_stray_bytes(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const auto [code, length] = first_character(text);
    const bool stray = stands_for_stray_byte(code);
    bytes += stray ? static_cast<char>(code - kStrayBase) : text.front();
    text.remove_prefix(stray ? length : 1);
  }
  return bytes;
}

bool is_wide_text(std::string_view bytes) { return wide_encoding_of(bytes) != nullptr; }

bool is_plain_text(std::string_view bytes) {
  return !is_wide_text(bytes) && !bytes.starts_with(kUtf8Mark) &&
         bytes.find('\r') == std::string::npos;
}

void decode_text(std::string_view bytes, const std::string& source,
                 const std::function<void(std::string_view)>& take) {
  bool after_return = false;
  std::string lines;
  const auto with_line_feeds = [&](std::string_view piece) {
    lines.clear();
    for (const char letter : piece) {
      const bool ends_pair = std::exchange(after_return, letter == '\r') && letter == '\n';
      if (!ends_pair) lines += after_return ? '\n' : letter;
    }
    take(lines);
  };
  if (const WideEncoding* wide = wide_encoding_of(bytes)) {
    convert_to_utf8(bytes, *wide, source, with_line_feeds);
    return;
  }
  for (size_t done = bytes.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0; done < bytes.size();
       done += kPieceSize)
    with_line_feeds(bytes.substr(done, kPieceSize));
}

std::string decoded_text(std::string_view bytes, const std::string& source) {
  std::string text;
  decode_text(bytes, source, [&](std::string_view piece) { text += piece; });
  return text;
}

}  // namespace fulmen::detail
