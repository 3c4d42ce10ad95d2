#include <fmt/format.h>
#include <fulmen/data/chat/lexer.h>

#include <algorithm>
#include <charconv>
#include <unicode/unistr.h>

namespace fulmen::detail::jinja {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_in_name(char letter) {
  return std::isalnum(static_cast<uint8_t>(letter)) != 0 || letter == '_';
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_data();
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (!rest_.empty()) {
        read_tag();
      }
    }
    add(Token::Kind::end, "the end");
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    line_ += std::ranges::count(taken, '\n');
    if (!taken.empty()) starts_line_ = taken.back() == '\n';
    return taken;
  }
  void add(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  void read_data() {
    const bool starts_line = starts_line_;
    size_t length = rest_.find('{');
    while (length != std::string_view::npos &&
           std::string_view("{%#").find(peek(length + 1)) == std::string_view::npos)
      length = rest_.find('{', length + 1);
    std::string_view data = take(length);
    if (peek(2) == '-') {
      data.remove_suffix(trailing_space(data));
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t line_start = data.rfind('\n') + 1;
      if ((line_start > 0 || starts_line) && trailing_space(data) >= data.size() - line_start)
        data = data.substr(0, line_start);
    }
    if (!data.empty()) add(Token::Kind::data, data);
  }

  void skip_after_tag(char sign, bool is_block) {
    if (sign == '-') take(leading_space(rest_));
    if (sign != '-' && sign != '+' && is_block && peek() == '\n') take(1);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}", 2);
    if (end == std::string_view::npos) refuse_at(line_, "a comment is not closed");
    const char sign = rest_[end - 1];
    take(end + 2);
    skip_after_tag(sign, /*is_block=*/true);
  }

  void read_tag() {
    const bool is_block = peek(1) == '%';
    const std::string_view closer = is_block ? "%}" : "}}";
    add(Token::Kind::symbol, take(2));
    if (peek() == '-' || peek() == '+') take(1);
    for (open_braces_ = 0; take(leading_space(rest_)), !rest_.empty(); read_token()) {
      const char sign = peek();
      const size_t signs = sign == '-' || (sign == '+' && is_block) ? 1 : 0;
      if (open_braces_ > 0 || !rest_.substr(signs).starts_with(closer)) continue;
      take(signs);
      add(Token::Kind::symbol, take(2));
      return skip_after_tag(sign, is_block);
    }
  }

  void read_token() {
    if (peek() == '\'' || peek() == '"') return read_string();
    if (is_digit(peek())) return read_number();
    if (is_in_name(peek()))
      return add(Token::Kind::name,
                 take(std::ranges::find_if_not(rest_, is_in_name) - rest_.begin()));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return add(Token::Kind::symbol, take(2));
    }
    open_braces_ += peek() == '{' ? 1 : peek() == '}' ? -1 : 0;
    add(Token::Kind::symbol, take(1));
  }

  void read_number() {
    size_t length = 0;
    const auto skip_digits = [&](size_t before) {
      if (!is_digit(peek(length + before))) return;
      for (length += before; is_digit(peek(length)) || peek(length) == '_';) ++length;
    };
    skip_digits(0);
    // As in `pair.0.1`.
    const bool is_index = tokens_.back().kind == Token::Kind::symbol && tokens_.back().text == ".";
    if (peek(length) == '.' && !is_index) skip_digits(1);
    if (peek(length) == 'e' || peek(length) == 'E')
      skip_digits(peek(length + 1) == '-' || peek(length + 1) == '+' ? 2 : 1);
    add(Token::Kind::number, take(length));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const char quote = take(1).front();
    std::string text;
    while (peek() != quote) {
      if (rest_.empty()) refuse_at(line_, "a string is not closed");
      text += peek() == '\\' ? read_escape() : std::string(take(1));
    }
    take(1);
    add(Token::Kind::string, text);
  }

  std::string read_escape() {
    take(1);
    const char letter = peek();
    if (const size_t place = std::string_view("\\'\"abfnrtv").find(letter);
        place != std::string_view::npos) {
      take(1);
      return {std::string_view("\\'\"\a\b\f\n\r\t\v")[place]};
    }
    if (letter == '\n') return std::string(take(1).substr(1));
    const bool is_octal = letter >= '0' && letter <= '7';
    const size_t most = is_octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
    if (most == 8 && letter != 'U') return "\\";
    if (!is_octal) take(1);
    uint32_t code = 0;
    const std::string_view digits = rest_.substr(0, most);
    take(std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr -
         digits.begin());
    std::string character;
    return icu::UnicodeString(static_cast<UChar32>(code)).toUTF8String(character);
  }

  std::string_view rest_;
  std::vector<Token> tokens_;
  int64_t line_ = 1;
  bool starts_line_ = true;
  int64_t open_braces_ = 0;
};

}  // namespace

std::vector<Token> tokens_of(std::string_view source) {
  if (source.ends_with('\n')) source.remove_suffix(1);
  return Lexer(source).run();
}

void refuse_at(int64_t line, std::string_view problem) {
  throw TemplateError(fmt::format("line {}: {}", line, problem));
}

}  // namespace fulmen::detail::jinja
