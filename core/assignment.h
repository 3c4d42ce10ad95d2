#pragma once

#include <type_traits>
#include <utility>

namespace fulmen::detail {

/// Gives a variable another value while it lives.
template <class T>
class [[nodiscard]] Assignment {
 public:
  Assignment(T& variable, std::type_identity_t<T> value)
      : variable_(variable), earlier_(std::exchange(variable, std::move(value))) {}
  Assignment(const Assignment&) = delete;
  Assignment& operator=(const Assignment&) = delete;
  ~Assignment() { variable_ = std::move(earlier_); }

 private:
  T& variable_;
  T earlier_;
};

}  // namespace fulmen::detail
