#pragma once

#include <string>
#include <vector>

namespace fulmen::detail {

/// Shell patterns such as "*.bias", which remember whether they have matched anything. One in
/// parentheses need not.
class NamePatterns {
 public:
  explicit NamePatterns(const std::vector<std::string>& patterns);

  bool matches(const std::string& name);
  /// Throws InputError for a pattern that no name has matched.
  /// `nothing` ends "... matches <nothing>."
  void refuse_unmatched(std::string_view option, std::string_view nothing) const;

 private:
  struct Pattern {
    std::string text;
    bool has_matched = false;
  };

  std::vector<Pattern> patterns_;
  /// To suggest one in place of a typo.
  std::vector<std::string> some_names_;
};

}  // namespace fulmen::detail
