#pragma once

#include <fulmen/data/text/pipeline.h>

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace fulmen::detail {

/// Cuts text into the pieces that GPT-2's tokens never reach across: words with the space before
/// them, numbers, punctuation, English contractions and white space.
class WordSplitter {
 public:
  explicit WordSplitter(Pipeline::Digits digits);

  /// The pieces cover all of `text`. A byte that is not UTF-8 is one by itself.
  void split(std::string_view text, const std::function<void(std::string_view)>& take) const;

 private:
  std::shared_ptr<pcre2_real_code_8> pattern_;
};

}  // namespace fulmen::detail
