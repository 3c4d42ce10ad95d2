#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace fulmen::detail {

/// A regular expression of a tokenizer's file. Copies are for the same thread.
class Regex {
 public:
  using Take = std::function<void(std::string_view piece, bool is_match)>;

  /// In Oniguruma's syntax, which `tokenizers` uses. Throws TokenizerProblem for one that PCRE2
  /// would read differently.
  explicit Regex(std::string_view expression, bool is_literal = false);

  /// Gives `take` the matches and what is between them. A byte that is not UTF-8 is a piece by
  /// itself, and no match.
  void cut(std::string_view text, const Take& take) const;
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  void cut_utf8(std::string_view text, const Take& take) const;

  std::shared_ptr<pcre2_real_code_8> code_;
  std::shared_ptr<pcre2_real_match_data_8> match_;
  bool is_compiled_to_machine_code_ = false;
};

}  // namespace fulmen::detail
