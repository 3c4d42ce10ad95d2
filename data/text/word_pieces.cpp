#include <fmt/format.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/error.h>
#include <fulmen/data/text/word_pieces.h>

#include <algorithm>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/utf8.h>

namespace fulmen::detail {
namespace {

bool is_newer_than(UChar32 code, uint8_t unicode_version) {
  std::array<uint8_t, U_MAX_VERSION_LENGTH> age{};
  u_charAge(code, age.data());
  return age[0] > unicode_version;
}

// Hugging Face's tokenizers go by the categories of Unicode 8.
bool is_in_category(UChar32 code, uint32_t mask) {
  return (U_GET_GC_MASK(code) & mask) != 0 && (code < 0x80 || !is_newer_than(code, 8));
}

bool is_punctuation(UChar32 code) {
  return code < 0x80 ? code > ' ' && code < 0x7F && !u_isalnum(code)
                     : is_in_category(code, U_GC_P_MASK);
}

bool is_chinese(UChar32 code) {
  constexpr std::pair<UChar32, UChar32> kBlocks[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  return code >= 0x3400 && std::ranges::any_of(kBlocks, [&](const auto& block) {
           return code >= block.first && code <= block.second;
         });
}

bool is_dropped(UChar32 code) {
  if (code == '\t' || code == '\n' || code == '\r') return false;
  return code == 0xFFFD || is_in_category(code, U_GC_CC_MASK | U_GC_CF_MASK | U_GC_CO_MASK);
}

// A byte that is not UTF-8 reads as U+FFFD.
UChar32 take_character(std::string_view& text) {
  const auto [code, length] = first_character(text);
  text.remove_prefix(std::max<size_t>(length, 1));
  return length > 0 ? static_cast<UChar32>(code) : 0xFFFD;
}

}  // namespace

WordPieces::WordPieces(const Vocabulary& vocabulary)
    : settings_(vocabulary.pipeline.word_piece.value()) {
  for (const Vocabulary::Token& token : vocabulary.tokens) ids_.emplace(token.bytes, token.id);
  if (!ids_.contains(settings_.unknown)) {
    throw InputError(fmt::format("{}: the vocabulary lacks its unk_token '{}'. Download it again.",
                                 vocabulary.source, settings_.unknown));
  }
  unknown_ = ids_.at(settings_.unknown);
  for (const Vocabulary::Token& token : vocabulary.added) {
    if (token.is_normalized) added_.add({normalized(token.bytes), token.id});
  }
}

std::string WordPieces::normalized(std::string_view text) const {
  icu::UnicodeString cleaned;
  while (!text.empty()) {
    const UChar32 code = take_character(text);
    if (settings_.cleans_text && is_dropped(code)) continue;
    const bool stands_alone = settings_.splits_chinese && is_chinese(code);
    if (stands_alone) cleaned.append(u' ');
    cleaned.append(settings_.cleans_text && u_isUWhiteSpace(code) ? UChar32{' '} : code);
    if (stands_alone) cleaned.append(u' ');
  }
  const bool strips_accents = settings_.strips_accents.value_or(settings_.lowercases);
  UErrorCode status = U_ZERO_ERROR;
  if (strips_accents)
    cleaned = icu::Normalizer2::getNFDInstance(status)->normalize(cleaned, status);
  icu::UnicodeString result;
  for (int32_t place = 0; place < cleaned.length(); place = cleaned.moveIndex32(place, 1)) {
    const UChar32 code = cleaned.char32At(place);
    if (strips_accents && is_in_category(code, U_GC_MN_MASK)) continue;
    // Letter by letter, so a final sigma is like any other. Only the dotted I becomes two.
    result.append(settings_.lowercases ? u_tolower(code) : code);
    if (settings_.lowercases && code == 0x130) result.append(u'\u0307');
  }
  std::string bytes;
  return result.toUTF8String(bytes);
}

// The longest piece that the vocabulary has, again and again.
void WordPieces::encode_word(std::string_view word, std::vector<int32_t>& ids) const {
  const size_t ids_before = ids.size();
  const auto starts_letter = [](char byte) { return !U8_IS_TRAIL(byte); };
  bool is_known = std::ranges::count_if(word, starts_letter) <= settings_.most_letters;
  for (size_t start = 0; is_known && start < word.size();) {
    const size_t prefix = start > 0 ? settings_.prefix.size() : 0;
    std::string piece = settings_.prefix.substr(0, prefix).append(word.substr(start));
    while (piece.size() > prefix && !ids_.contains(piece)) piece.pop_back();
    is_known = piece.size() > prefix;
    if (is_known) ids.push_back(ids_.at(piece));
    start += piece.size() - prefix;
  }
  if (is_known) return;
  ids.resize(ids_before);
  ids.push_back(unknown_);
}

void WordPieces::encode_words(std::string_view text, std::vector<int32_t>& ids) const {
  const char* start = text.data();
  while (!text.empty()) {
    const char* const letter = text.data();
    const UChar32 code = take_character(text);
    const bool stands_alone = is_punctuation(code);
    if (!stands_alone && !u_isUWhiteSpace(code)) continue;
    encode_word({start, letter}, ids);
    start = text.data();
    if (stands_alone) encode_word({letter, start}, ids);
  }
  encode_word({start, std::to_address(text.begin())}, ids);
}

size_t WordPieces::encode(std::string_view text, size_t limit, std::vector<int32_t>& ids) {
  if (limit < text.size()) text = text.substr(0, text.substr(0, limit).find_last_of(" \n") + 1);
  const std::string plain = normalized(text);
  for (std::string_view rest = plain; !rest.empty();) {
    const auto [start, token] = added_.find_in(rest);
    encode_words(rest.substr(0, start), ids);
    if (token == nullptr) break;
    ids.push_back(token->id);
    rest.remove_prefix(start + token->bytes.size());
  }
  return text.size();
}

void WordPieces::append(std::string_view token, std::string& text) const {
  const bool continues = !text.empty() && token.starts_with(settings_.prefix);
  if (!continues && !text.empty()) text += ' ';
  text += token.substr(continues ? settings_.prefix.size() : 0);
}

}  // namespace fulmen::detail
