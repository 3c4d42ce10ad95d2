#pragma once

#include <cstdint>
#include <vector>

namespace fulmen::detail {

/// The last stages of a tokenizer, which make a model's input of a text's tokens.
struct Pipeline {
  /// A special token, or the place of a text.
  struct Part {
    static constexpr int32_t kFirstText = -1;
    static constexpr int32_t kSecondText = -2;

    int32_t id;
    int32_t type_id = 0;

    bool operator==(const Part&) const = default;
  };
  using Template = std::vector<Part>;

  Template single = {{Part::kFirstText}};
  Template pair = {{Part::kFirstText}, {Part::kSecondText, 1}};
  bool truncates_left = false;
  bool pads_left = false;
};

}  // namespace fulmen::detail
