#include <c10/util/Type.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <cctype>
#include <locale>

namespace fulmen::detail {
namespace {

// Edits that turn one word into the other; swapping two neighbours counts as one.
size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      const size_t replace = cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      cost[i][j] = std::min({replace, cost[i - 1][j] + 1, cost[i][j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

// The bytes in the printable character that starts `text`, or 0.
size_t printable_length(std::string_view text) {
  // Not ICU's decoder, which `fulmen::amp` must do without.
  using Utf8 = std::codecvt<char32_t, char8_t, std::mbstate_t>;
  static const auto& kUtf8 = std::use_facet<Utf8>(std::locale::classic());
  const auto* const begin = reinterpret_cast<const char8_t*>(text.data());
  const char8_t* end = begin;
  char32_t code = 0;
  char32_t* written = nullptr;
  std::mbstate_t state{};
  kUtf8.in(state, begin, begin + text.size(), end, &code, &code + 1, written);
  const bool is_control = code < ' ' || (code >= 0x7F && code < 0xA0);
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return is_surrogate || (is_control && code != '\n' && code != '\t') ? 0 : end - begin;
}

}  // namespace

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return result;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::string did_you_mean(std::string_view typed, const std::vector<std::string>& candidates) {
  const std::string word = lowercase(typed.substr(0, 200));
  const size_t limit = std::max<size_t>(1, word.size() / 3);
  size_t best_distance = limit + 1;
  const std::string* best = nullptr;
  for (const std::string& candidate : candidates) {
    const std::string other = lowercase(candidate);
    size_t distance = edit_distance(word, other);
    if (word.size() >= 4 && other.find(word) != std::string::npos) {
      distance = std::min(distance, limit);
    }
    if (distance < best_distance) {
      best_distance = distance;
      best = &candidate;
    }
  }
  return best != nullptr ? fmt::format("Did you mean '{}'?", *best) : "";
}

std::string suggest(std::string_view typed, const std::vector<std::string>& candidates) {
  if (candidates.empty()) return "There are none to choose from.";
  const std::string guess = did_you_mean(typed, candidates);
  return guess.empty() ? fmt::format("Choose from: {}.", fmt::join(candidates, ", ")) : guess;
}

std::string class_name(const std::type_info& type) {
  const std::string full = c10::demangle(type.name());
  const size_t scope = full.rfind("::", full.find('<'));
  return scope == std::string::npos ? full : full.substr(scope + 2);
}

std::string message_of(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, message.find("\nException raised from "));
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::vector<std::string> lines;
  for (const auto& row : rows) {
    std::string& line = lines.emplace_back();
    for (size_t column = 0; column < row.size(); ++column) {
      line += fmt::format("  {:{}}", row[column], std::max<size_t>(widths[column], 1));
    }
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return printable(fmt::format("{}", fmt::join(lines, "\n")));
}

std::string printable(std::string_view bytes) {
  std::string result;
  while (!bytes.empty()) {
    if (bytes.starts_with("\r\n")) bytes.remove_prefix(1);
    const size_t length = printable_length(bytes);
    result += length > 0 ? bytes.substr(0, length) : "\xEF\xBF\xBD";
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

}  // namespace fulmen::detail
