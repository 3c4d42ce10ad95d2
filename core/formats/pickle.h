#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace fulmen::detail {

/// A value in a Python pickle. What Python would call is only described, so nothing is ever run.
struct PickledValue {
  enum class Kind : uint8_t {
    /// None, a float, or an integer beyond 64 bits.
    other,
    integer,
    /// A string or bytes, in `text`.
    text,
    /// A tuple, list or set, in `items`.
    sequence,
    /// `items` holds keys and values in turn.
    dict,
    /// The function or class `text` of the module `module`.
    global,
    /// `callee` applied to `arguments`. `items` holds what was then put in the result, as in a
    /// dict.
    call,
    /// Data that is kept outside the pickle, and that `arguments` describes.
    reference,
  };

  Kind kind = Kind::other;
  int64_t integer = 0;
  std::string_view text;
  std::string_view module;
  const PickledValue* callee = nullptr;
  const PickledValue* arguments = nullptr;
  std::vector<const PickledValue*> items;
  /// The attributes that an object was then given, if any.
  const PickledValue* attributes = nullptr;
};

/// One pickle, of protocol 2 to 5. Its values point into the bytes, and may form cycles.
class Pickle {
 public:
  /// Takes the pickle off the front of `bytes`. Throws InputError with the bare cause.
  explicit Pickle(std::string_view& bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickledValue& root() const { return *root_; }
  const std::deque<PickledValue>& values() const { return values_; }

 private:
  std::deque<PickledValue> values_;
  const PickledValue* root_;
};

}  // namespace fulmen::detail
