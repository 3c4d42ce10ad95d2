#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/encoding.h>

#include <algorithm>
#include <array>
#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/ucnv.h>
#include <unicode/utf8.h>
#include <utility>

namespace fulmen::detail {
namespace {

constexpr char32_t kStrayBase = 0xF700;
constexpr size_t kPieceSize = size_t{1} << 16U;

// What a byte-order mark says.
struct Signature {
  explicit Signature(std::string_view bytes, std::string otherwise = "UTF-8")
      : encoding(std::move(otherwise)) {
    UErrorCode status = U_ZERO_ERROR;
    const std::string start(bytes.substr(0, 8));
    const char* found = ucnv_detectUnicodeSignature(
        start.c_str(), static_cast<int32_t>(start.size()), &length, &status);
    if (found != nullptr) encoding = found;
  }

  std::string encoding;
  int32_t length = 0;
};

bool stands_for_stray_byte(char32_t code) {
  return code >= kStrayBase + 0x80 && code <= kStrayBase + 0xFF;
}

void convert_to_utf8(std::string_view bytes, const Signature& signature, const std::string& source,
                     const std::function<void(std::string_view)>& take) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer from(ucnv_open(signature.encoding.c_str(), &status));
  if (U_FAILURE(status)) {
    throw OptionError("data.encoding",
                      fmt::format("is '{}', which is unknown. Use a name such as windows-1252.",
                                  signature.encoding));
  }
  const icu::LocalUConverterPointer to(ucnv_open("UTF-8", &status));
  ucnv_setToUCallBack(from.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  std::array<UChar, 1024> pivot{};
  UChar* pivot_start = pivot.data();
  UChar* pivot_end = pivot.data();
  std::string piece(2 * kPieceSize, '\0');
  const char* const last = bytes.data() + bytes.size();
  for (const char* next = bytes.data() + signature.length; next != last;) {
    char* end = piece.data();
    const char* const limit = next + std::min<size_t>(kPieceSize / 2, last - next);
    ucnv_convertEx(to.getAlias(), from.getAlias(), &end, end + piece.size(), &next, limit,
                   pivot.data(), &pivot_start, &pivot_end, pivot.data() + pivot.size(),
                   /*reset=*/false, /*flush=*/limit == last, &status);
    if (U_FAILURE(status)) {
      throw InputError(
          fmt::format("{}: starts as {}, but is cut or damaged at byte {}. Save it again.", source,
                      signature.encoding, next - bytes.data()));
    }
    take({piece.data(), end});
  }
}

}  // namespace

Character first_character(std::string_view text) {
  const auto* const bytes = reinterpret_cast<const uint8_t*>(text.data());
  const size_t available = std::min<size_t>(text.size(), U8_MAX_LENGTH);
  size_t length = 0;
  UChar32 code = 0;
  // NOLINTNEXTLINE(bugprone-inc-dec-in-conditions): in ICU's macro.
  U8_NEXT(bytes, length, available, code);
  return code < 0 ? Character() : Character{static_cast<char32_t>(code), length};
}

size_t utf8_length(std::string_view bytes) {
  size_t length = 0;
  for (size_t next = 1; length < bytes.size() && next > 0; length += next)
    next = first_character(bytes.substr(length)).length;
  return length;
}

std::string_view trimmed(std::string_view text) {
  const auto is_plain = [](char letter) { return letter > ' ' && letter < '\x7F'; };
  if (text.empty() || (is_plain(text.front()) && is_plain(text.back()))) return text;
  size_t begin = text.size();
  size_t end = begin;
  for (size_t place = 0; place < text.size();) {
    const auto [code, length] = first_character(text.substr(place));
    const size_t next = place + std::max<size_t>(length, 1);
    if (!u_isUWhiteSpace(static_cast<UChar32>(code))) {
      begin = std::min(begin, place);
      end = next;
    }
    place = next;
  }
  return text.substr(begin, end - begin);
}

std::string composed(std::string_view text) {
  UErrorCode status = U_ZERO_ERROR;
  std::string result;
  icu::StringByteSink<std::string> sink(&result);
  icu::Normalizer2::getNFCInstance(status)->normalizeUTF8(
      0, {text.data(), static_cast<int32_t>(text.size())}, sink, nullptr, status);
  return result;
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

bool is_wide_text(std::string_view bytes) { return Signature(bytes).encoding != "UTF-8"; }

bool is_plain_text(std::string_view bytes) {
  return Signature(bytes).length == 0 && bytes.find('\r') == std::string::npos;
}

void decode_text(std::string_view bytes, const std::string& source,
                 const std::function<void(std::string_view)>& take, const std::string& encoding) {
  bool after_return = false;
  std::string lines;
  const auto with_line_feeds = [&](std::string_view piece) {
    lines.clear();
    while (!piece.empty()) {
      if (after_return && piece.front() == '\n') piece.remove_prefix(1);
      const size_t end = std::min(piece.find('\r'), piece.size());
      after_return = end < piece.size();
      lines.append(piece.substr(0, end)).append(after_return ? "\n" : "");
      piece.remove_prefix(after_return ? end + 1 : end);
    }
    take(lines);
  };
  const Signature signature(bytes, encoding);
  if (ucnv_compareNames(signature.encoding.c_str(), "UTF-8") != 0) {
    convert_to_utf8(bytes, signature, source, with_line_feeds);
    return;
  }
  for (size_t done = signature.length; done < bytes.size(); done += kPieceSize)
    with_line_feeds(bytes.substr(done, kPieceSize));
}

std::string decoded_text(std::string_view bytes, const std::string& source) {
  std::string text;
  decode_text(bytes, source, [&](std::string_view piece) { text += piece; });
  return text;
}

}  // namespace fulmen::detail
