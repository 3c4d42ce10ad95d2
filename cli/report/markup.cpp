#include <fmt/format.h>
#include <fulmen/cli/report/markup.h>
#include <fulmen/core/text.h>

namespace fulmen::detail {

std::string escaped(std::string_view text) {
  std::string markup;
  for (const char letter : printable(text)) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      markup += letter;
    } else {
      markup += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return markup;
}

std::string percent(double share) {
  if (share > 0 && share < 0.005) return "under 1%";
  if (share < 1 && share >= 0.995) return "over 99%";
  return fmt::format("{:.0f}%", 100 * share);
}

}  // namespace fulmen::detail
