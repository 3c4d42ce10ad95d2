#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/text/regex.h>
#include <fulmen/data/text/tokenizer_spec.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

namespace fulmen::detail {
namespace {

const PCRE2_UCHAR* code_units(std::string_view text) {
  return reinterpret_cast<const PCRE2_UCHAR*>(text.data());
}

// As `utf8_length`, but quick on ASCII.
size_t valid_length(std::string_view text) {
  for (size_t place = 0; place < text.size();) {
    const bool is_ascii = static_cast<uint8_t>(text[place]) < 0x80;
    const size_t length = is_ascii ? 1 : first_character(text.substr(place)).length;
    if (length == 0) return place;
    place += length;
  }
  return text.size();
}

[[noreturn]] void refuse_pattern(std::string_view expression, std::string_view reason) {
  throw TokenizerProblem(fmt::format("has the pattern '{}', {}", expression, reason));
}

// Rewrites what the two syntaxes mean differently.
class PcreTranslation {
 public:
  explicit PcreTranslation(std::string_view expression) : whole_(expression), rest_(expression) {
    while (!rest_.empty()) {
      if (rest_.front() == '\\' && rest_.size() > 1) {
        const char letter = take(2).back();
        result += escape(letter);
      } else if (rest_.front() == '[') {
        open_class();
      } else if (depth_ > 0) {
        if (rest_.starts_with("&&")) refuse("&&");
        const std::string_view letter = take(1);
        if (letter != "]" || --depth_ == 0) result += letter;
      } else {
        // Oniguruma's (?m) is PCRE2's (?s), and its {1,3}+ repeats the repetition.
        for (const char* other : {"(?m", "(?im", "}+", "{,"}) {
          if (rest_.starts_with(other)) refuse(other);
        }
        result += take(1);
      }
    }
  }

  std::string result;

 private:
  [[noreturn]] void refuse(std::string_view part) const {
    refuse_pattern(whole_, fmt::format("whose {} fulmen lacks", part));
  }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // A class inside another only adds its members.
  void open_class() {
    if (depth_ > 0 && (rest_.starts_with("[^") || rest_.starts_with("[:")))
      refuse(rest_.substr(0, 2));
    const std::string_view start = take(rest_.starts_with("[^") ? 2 : 1);
    if (depth_++ == 0) result += start;
    if (rest_.starts_with(']')) result.append("\\").append(take(1));
  }

  std::string escape(char letter) {
    // PCRE2's \s also takes U+180E, and its \w leaves out most marks.
    const std::string space = R"(\t-\r\x{85}\p{Z})";
    const std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    const std::string lone_word = word + R"(\xB2\xB3\xB9\xBC-\xBE)";
    const bool is_inside = depth_ > 0;
    if (letter == 's') return is_inside ? space : "[" + space + "]";
    if (letter == 'S') return is_inside ? R"(\P{White_Space})" : "[^" + space + "]";
    if (letter == 'w') return is_inside ? word : "[" + lone_word + "]";
    if (letter == 'W' && !is_inside) return "[^" + lone_word + "]";
    if (letter == 'b' && !is_inside)
      return fmt::format("(?:(?<=[{0}])(?![{0}])|(?<![{0}])(?=[{0}]))", lone_word);
    if (letter == 'u') return fmt::format("\\x{{{}}}", take(4));
    if (letter == 'v') return "\\x0B";
    if (std::string_view("WBhHQENVy").find(letter) != std::string_view::npos)
      refuse(std::string{'\\', letter});
    std::string plain{'\\', letter};
    if (!rest_.starts_with('{') || (letter != 'p' && letter != 'P' && letter != 'x')) return plain;
    // For PCRE2, \p{Han} would take the punctuation of that script too.
    const std::string name(take(rest_.find('}') + 1));
    const bool is_script = letter != 'x' && name.size() > 4;
    return plain + (is_script ? "{sc=" + name.substr(1) : name);
  }

  std::string_view whole_;
  std::string_view rest_;
  int depth_ = 0;
};

}  // namespace

Regex::Regex(std::string_view expression, bool is_literal) {
  const std::string text =
      is_literal ? std::string(expression) : PcreTranslation(expression).result;
  const uint32_t options = PCRE2_UTF | (is_literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE);
  int error = 0;
  PCRE2_SIZE where = 0;
  code_.reset(pcre2_compile(code_units(text), text.size(), options, &error, &where, nullptr),
              pcre2_code_free);
  if (!code_) {
    std::array<char, 256> message{};
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
    refuse_pattern(expression, fmt::format("of which PCRE2 says: {}", message.data()));
  }
  is_compiled_to_machine_code_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
  match_.reset(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match_) throw std::bad_alloc();
}

void Regex::cut_utf8(std::string_view text, const Take& take) const {
  size_t done = 0;
  for (uint32_t options = PCRE2_NO_UTF_CHECK;; options |= PCRE2_NOTEMPTY_ATSTART) {
    const auto search = [&](auto* function, uint32_t more) {
      return function(code_.get(), code_units(text), text.size(), done, options | more,
                      match_.get(), nullptr);
    };
    int status = PCRE2_ERROR_JIT_STACKLIMIT;
    if (is_compiled_to_machine_code_) status = search(pcre2_jit_match, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(pcre2_match, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0)
      throw InputError("the text holds a word too long for PCRE2. Break it up with spaces.");
    const PCRE2_SIZE* found = pcre2_get_ovector_pointer(match_.get());
    const size_t begin = found[0];
    const size_t end = found[1];
    if (begin > done) take(text.substr(done, begin - done), false);
    take(text.substr(begin, end - begin), true);
    done = end;
  }
  if (done < text.size()) take(text.substr(done), false);
}

void Regex::cut(std::string_view text, const Take& take) const {
  while (!text.empty()) {
    const size_t valid = valid_length(text);
    if (valid > 0) {
      cut_utf8(text.substr(0, valid), take);
    } else {
      take(text.substr(0, 1), false);
    }
    text.remove_prefix(std::max<size_t>(valid, 1));
  }
}

std::string Regex::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  cut(text,
      [&](std::string_view piece, bool is_match) { result += is_match ? replacement : piece; });
  return result;
}

}  // namespace fulmen::detail
