#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/chat/text.h>

#include <algorithm>
#include <unicode/uchar.h>

namespace fulmen::detail::jinja {
namespace {

bool continues_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) == 0x80U; }

bool is_python_space(std::string_view character) {
  const char32_t code = first_character(character).code;
  return u_isUWhiteSpace(static_cast<UChar32>(code)) != 0 || (code >= 0x1C && code <= 0x1F);
}

size_t leading_run(std::string_view text, const auto& belongs) {
  size_t done = 0;
  while (done < text.size()) {
    size_t end = done + 1;
    while (end < text.size() && continues_character(text[end])) ++end;
    if (!belongs(text.substr(done, end - done))) break;
    done = end;
  }
  return done;
}

size_t trailing_run(std::string_view text, const auto& belongs) {
  size_t left = text.size();
  while (left > 0) {
    size_t begin = left - 1;
    while (begin > 0 && continues_character(text[begin])) --begin;
    if (!belongs(text.substr(begin, left - begin))) break;
    left = begin;
  }
  return text.size() - left;
}

}  // namespace

size_t leading_space(std::string_view text) { return leading_run(text, is_python_space); }
size_t trailing_space(std::string_view text) { return trailing_run(text, is_python_space); }

Text& Text::operator+=(std::string_view bytes) {
  if (size() + bytes.size() > kLongest) throw TemplateError("a text grows beyond 64 MB");
  bytes_ += bytes;
  return *this;
}

Text& Text::operator+=(const Text& other) {
  if (marks_.size() + other.marks_.size() > kLongest / 16)
    throw TemplateError("a text is made of too many pieces");
  for (const Mark& mark : other.marks_)
    marks_.push_back({size() + mark.begin, size() + mark.end, mark.origin});
  return *this += other.bytes_;
}

Text Text::part(size_t begin, size_t end) const {
  Text result(bytes_.substr(begin, end - begin));
  for (const Mark& mark : marks_) {
    const size_t from = std::max(begin, mark.begin);
    const size_t to = std::min(end, mark.end);
    // An empty text has a place too.
    if (from < to || (from == to && (begin == end || mark.begin == mark.end)))
      result.marks_.push_back({from - begin, to - begin, mark.origin});
  }
  return result;
}

Text Text::rewritten(std::string bytes) const {
  Text result(std::move(bytes));
  const auto is_like_first = [&](const Mark& mark) { return mark.origin == marks_[0].origin; };
  if (!marks_.empty() && std::ranges::all_of(marks_, is_like_first)) result.mark(marks_[0].origin);
  return result;
}

std::vector<size_t> Text::character_starts() const {
  std::vector<size_t> starts;
  for (size_t place = 0; place < size(); ++place) {
    if (!continues_character(bytes_[place])) starts.push_back(place);
  }
  starts.push_back(size());
  return starts;
}

Text Text::stripped(bool left, bool right, const std::optional<std::string>& characters) const {
  const auto goes = [&](std::string_view character) {
    return characters ? characters->find(character) != std::string::npos
                      : is_python_space(character);
  };
  const size_t begin = left ? leading_run(bytes_, goes) : 0;
  const std::string_view rest = std::string_view(bytes_).substr(begin);
  return part(begin, size() - (right ? trailing_run(rest, goes) : 0));
}

}  // namespace fulmen::detail::jinja
