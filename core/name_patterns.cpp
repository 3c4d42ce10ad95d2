#include <fmt/format.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/core/refusal.h>
#include <fulmen/core/text.h>

#include <fnmatch.h>

namespace fulmen::detail {

NamePatterns::NamePatterns(const std::vector<std::string>& patterns) {
  for (const std::string& text : patterns) {
    const bool is_optional = text.starts_with('(') && text.ends_with(')');
    patterns_.push_back({text, /*has_matched=*/is_optional});
    if (!is_optional) continue;
    // A folder's pattern may end in a slash.
    patterns_.push_back({text.substr(1, text.size() - (text.ends_with("/)") ? 3 : 2)), true});
  }
}

bool NamePatterns::matches(const std::string& name) {
  constexpr size_t kMostNamesKept = 2000;
  if (!patterns_.empty() && some_names_.size() < kMostNamesKept) some_names_.push_back(name);
  bool found = false;
  for (Pattern& pattern : patterns_) {
    if (fnmatch(pattern.text.c_str(), name.c_str(), 0) == 0) found = pattern.has_matched = true;
  }
  return found;
}

void NamePatterns::refuse_unmatched(std::string_view option, std::string_view nothing) const {
  for (const Pattern& pattern : patterns_) {
    if (pattern.has_matched) continue;
    const std::string guess = did_you_mean(pattern.text, some_names_);
    refuse_unless_saved(
        pattern.text,
        fmt::format("'{0}' in {1} matches {2}. {3} If it need not match, write '({0})'.",
                    pattern.text, option, nothing,
                    guess.empty() ? "Correct it, or remove it." : guess));
  }
}

}  // namespace fulmen::detail
