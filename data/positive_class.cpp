#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/data/positive_class.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

bool are_no_and_yes(const std::string& no, const std::string& yes) {
  constexpr std::string_view kNo[] = {"no",  "n",  "false",    "f",   "0",
                                      "0.0", "-1", "negative", "neg", "-"};
  constexpr std::string_view kYes[] = {"yes", "y",  "true",     "t",   "1",
                                       "1.0", "+1", "positive", "pos", "+"};
  return std::ranges::count(kNo, lowercase(no)) > 0 && std::ranges::count(kYes, lowercase(yes)) > 0;
}

}  // namespace

int64_t positive_class_of(const std::vector<std::string>& classes,
                          const std::vector<double>& counts) {
  if (classes.size() != 2 || are_no_and_yes(classes[0], classes[1])) return 1;
  if (!are_no_and_yes(classes[1], classes[0]) && 2 * counts[0] > counts[1]) return 1;
  note(printable("Scores such as F1 take '" + classes[0] + "' for the positive class."));
  return 0;
}

}  // namespace fulmen::detail
