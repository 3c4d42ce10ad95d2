#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>

namespace fulmen::detail {
namespace {

Normalizer normal_form(const std::string& name) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* form = icu::Normalizer2::getInstance(
      nullptr, name.starts_with("NFK") ? "nfkc" : "nfc",
      name.ends_with('C') ? UNORM2_COMPOSE : UNORM2_DECOMPOSE, status);
  const auto known = std::make_shared<icu::UnicodeSet>(
      icu::UnicodeString::fromUTF8(fmt::format("[:age={}.0:]", kUnicodeOfNormalForms)), status);
  if (U_FAILURE(status)) throw Error("this ICU lacks its data. Install one that has it.");
  known->freeze();
  return [form, known](std::string_view text) {
    std::string result;
    icu::StringByteSink<std::string> sink(&result);
    UErrorCode ignored = U_ZERO_ERROR;
    icu::FilteredNormalizer2(*form, *known).normalizeUTF8(0, text, sink, nullptr, ignored);
    return result;
  };
}

// `change` appends what a character becomes.
template <class Change>
Normalizer for_each_character(Change change) {
  return [change](std::string_view text) {
    std::string result;
    while (!text.empty()) change(take_character(text), result);
    return result;
  };
}

Normalizer without_category(uint32_t mask, int unicode_version) {
  return for_each_character([=](int32_t code, std::string& result) {
    if (!is_in_category(code, mask, unicode_version)) append_character(code, result);
  });
}

// Letter by letter, so a final sigma is like any other. Only the dotted I becomes two.
void append_lowercase(int32_t code, std::string& result) {
  append_character(is_in_unicode(code, kNewestUnicode) ? u_tolower(code) : code, result);
  if (code == 0x130) append_character(0x307, result);
}

void append_cleaned(int32_t code, std::string& result) {
  const bool is_control =
      code != '\t' && code != '\n' && code != '\r' &&
      is_in_category(code, U_GC_CC_MASK | U_GC_CF_MASK | U_GC_CO_MASK, kUnicodeOfBert);
  if (code != 0xFFFD && !is_control) append_character(is_white_space(code) ? ' ' : code, result);
}

void append_chinese_apart(int32_t code, std::string& result) {
  constexpr std::pair<int32_t, int32_t> kBlocks[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  const bool is_chinese = code >= 0x3400 && std::ranges::any_of(kBlocks, [&](const auto& block) {
                            return code >= block.first && code <= block.second;
                          });
  if (is_chinese) result += ' ';
  append_character(code, result);
  if (is_chinese) result += ' ';
}

Normalizer one_after_another(std::vector<Normalizer> normalizers) {
  return [all = std::move(normalizers)](std::string_view text) {
    std::string result(text);
    for (const Normalizer& normalize : all) result = normalize(result);
    return result;
  };
}

Normalizer bert_normalizer(const Json& step) {
  std::vector<Normalizer> parts;
  if (is_set(step, "clean_text")) parts.push_back(for_each_character(append_cleaned));
  if (is_set(step, "handle_chinese_chars"))
    parts.push_back(for_each_character(append_chinese_apart));
  if (is_set(step, "strip_accents")) {
    parts.push_back(normal_form("NFD"));
    parts.push_back(without_category(U_GC_MN_MASK, kUnicodeOfBert));
  }
  if (is_set(step, "lowercase")) parts.push_back(for_each_character(append_lowercase));
  return one_after_another(std::move(parts));
}

Normalizer normalizer_of(const Json& step) {
  const std::string type = step.at("type");
  if (type == "BertNormalizer") return bert_normalizer(step);
  if (type == "Lowercase") return for_each_character(append_lowercase);
  if (type == "StripAccents") return without_category(U_GC_M_MASK, kUnicodeOfNormalForms);
  if (type == "Precompiled")
    return make_precompiled_normalizer(step.at("precompiled_charsmap").get<std::string>());
  if (type == "Replace") {
    return [pattern = pattern_of(step), content = step.at("content").get<std::string>()](
               std::string_view text) { return pattern.replace(text, content); };
  }
  if (type == "Prepend") {
    return [start = step.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? "" : start + std::string(text);
    };
  }
  if (type == "Strip") {
    return [left = is_set(step, "strip_left"),
            right = is_set(step, "strip_right")](std::string_view text) {
      if (left) text = without_space_before(text);
      return std::string(right ? without_space_after(text) : text);
    };
  }
  return normal_form(type);
}

}  // namespace

Normalizer make_normalizer(const StageSteps& steps) {
  std::vector<Normalizer> parts;
  std::ranges::transform(steps, std::back_inserter(parts), normalizer_of);
  return parts.empty() ? Normalizer() : one_after_another(std::move(parts));
}

}  // namespace fulmen::detail
