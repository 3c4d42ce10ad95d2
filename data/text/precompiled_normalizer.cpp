#include <fulmen/core/error.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

#include <cstring>
#include <unicode/brkiter.h>
#include <unicode/utext.h>

namespace fulmen::detail {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  uint32_t count = 0;
  for (const char letter : text.substr(0, text.find('='))) {
    const size_t digit = kDigits.find(letter);
    if (digit == std::string_view::npos) return "";
    bits = bits << 6U | static_cast<uint32_t>(digit);
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

// The table holds the size of a trie, the trie as a double array, and the replacements.
class CharacterMap {
 public:
  explicit CharacterMap(std::string_view table) {
    uint32_t size = 0;
    if (table.size() >= sizeof(size)) std::memcpy(&size, table.data(), sizeof(size));
    if (size < sizeof(uint32_t) || size > table.size() - sizeof(size))
      throw TokenizerProblem("has a damaged precompiled_charsmap");
    units_.resize(size / sizeof(uint32_t));
    std::memcpy(units_.data(), table.data() + sizeof(size), units_.size() * sizeof(uint32_t));
    replacements_ = table.substr(sizeof(size) + size);
    UErrorCode status = U_ZERO_ERROR;
    graphemes_.reset(icu::BreakIterator::createCharacterInstance(icu::Locale::getRoot(), status));
    if (U_FAILURE(status)) throw Error("this ICU lacks its data. Install one that has it.");
  }

  std::string operator()(std::string_view text) const {
    UErrorCode status = U_ZERO_ERROR;
    const icu::LocalUTextPointer source(
        utext_openUTF8(nullptr, text.data(), static_cast<int64_t>(text.size()), &status));
    graphemes_->setText(source.getAlias(), status);
    std::string result;
    for (int32_t begin = 0, end = 0; (end = graphemes_->next()) != icu::BreakIterator::DONE;
         begin = end)
      append_grapheme(text.substr(begin, end - begin), result);
    return result;
  }

 private:
  uint32_t unit_at(uint32_t place) const { return place < units_.size() ? units_[place] : 0; }
  static uint32_t offset_in(uint32_t unit) { return (unit >> 10U) << ((unit & 0x200U) >> 6U); }

  // That of the shortest key that the text starts with, or null.
  const char* replacement_for(std::string_view text) const {
    uint32_t place = offset_in(units_.front());
    for (const char letter : text) {
      const auto byte = static_cast<uint8_t>(letter);
      const uint32_t unit = unit_at(place ^ byte);
      if (byte == 0 || (unit & 0x800000FFU) != byte) break;
      place ^= byte ^ offset_in(unit);
      if ((unit & 0x100U) != 0)
        return &replacements_[std::min<size_t>(unit_at(place) & 0x7FFFFFFFU, replacements_.size())];
    }
    return nullptr;
  }

  // `tokenizers` replaces a short grapheme as a whole, even if the key is only its start.
  void append_grapheme(std::string_view grapheme, std::string& result) const {
    if (const char* whole = grapheme.size() < 6 ? replacement_for(grapheme) : nullptr) {
      result += whole;
      return;
    }
    while (!grapheme.empty()) {
      const std::string_view character = take_letter(grapheme);
      const char* replacement = replacement_for(character);
      result += replacement != nullptr ? replacement : character;
    }
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
  std::shared_ptr<icu::BreakIterator> graphemes_;
};

}  // namespace

Normalizer make_precompiled_normalizer(std::string_view base64) {
  return CharacterMap(from_base64(base64));
}

}  // namespace fulmen::detail
