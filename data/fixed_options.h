#pragma once

#include <fulmen/core/option_types.h>

namespace fulmen::detail {

/// An option under another value of which the same weights would compute something else.
struct FixedOption {
  enum class Kind : uint8_t {
    value,
    /// Training may go on with another value, as with a larger picture size.
    value_for_evaluation,
    /// The option names a file, and this is a fingerprint of what that says.
    content,
  };

  template <class T>
  static FixedOption of(std::string name, const T& value, Kind kind = Kind::value) {
    return {std::move(name), Codec<T>::write(value).brief(), kind};
  }

  std::string name;
  std::string value;
  Kind kind;
};

/// Ends a message about a changed one.
constexpr std::string_view kOnlyWeightsAdvice =
    "take only the weights, with weights_path and 'weights_strict: false'";

/// A model or a data module with such options. Checkpoints hold them, and every command compares.
class HasFixedOptions {
 public:
  virtual ~HasFixedOptions() = default;
  virtual std::vector<FixedOption> fixed_options() const { return {}; }
};

}  // namespace fulmen::detail
