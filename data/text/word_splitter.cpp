#include <fulmen/core/encoding.h>
#include <fulmen/core/error.h>
#include <fulmen/data/text/word_splitter.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

namespace fulmen::detail {
namespace {

const PCRE2_UCHAR* code_units(std::string_view text) {
  return reinterpret_cast<const PCRE2_UCHAR*>(text.data());
}

}  // namespace

WordSplitter::WordSplitter(Pipeline::Digits digits) {
  // Unicode's white space. PCRE2's \s also takes U+180E.
  const std::string space = R"(\t-\r\x{85}\p{Z})";
  // Where digits are cut off first, the text before them ends there, and they take no space along.
  const bool cuts = digits != Pipeline::Digits::joined;
  const std::string number = !cuts                                    ? R"( ?\p{N}+)"
                             : digits == Pipeline::Digits::individual ? R"(\p{N})"
                                                                      : R"(\p{N}+)";
  const std::string text = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+|)" + number + "| ?[^" + space +
                           R"(\p{L}\p{N}]+|[)" + space + "]+(?![^" + space +
                           (cuts ? R"(\p{N})" : "") + "])|[" + space + "]+";
  int error = 0;
  PCRE2_SIZE where = 0;
  pattern_.reset(pcre2_compile(code_units(text), text.size(), PCRE2_UTF | PCRE2_ANCHORED, &error,
                               &where, nullptr),
                 pcre2_code_free);
  if (!pattern_) throw Error("this PCRE2 lacks Unicode support. Install one that has it.");
  // Where that fails, the interpreter does the same work.
  pcre2_jit_compile(pattern_.get(), PCRE2_JIT_COMPLETE);
}

void WordSplitter::split(std::string_view text,
                         const std::function<void(std::string_view)>& take) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  for (size_t valid = 0; !text.empty();) {
    if (valid == 0) valid = utf8_length(text);
    size_t length = 1;
    if (valid > 0) {
      if (pcre2_match(pattern_.get(), code_units(text), valid, 0, PCRE2_NO_UTF_CHECK, match.get(),
                      nullptr) < 0)
        throw InputError("the text holds a word too long for PCRE2. Break it up with spaces.");
      length = pcre2_get_ovector_pointer(match.get())[1];
      valid -= length;
    }
    take(text.substr(0, length));
    text.remove_prefix(length);
  }
}

}  // namespace fulmen::detail
