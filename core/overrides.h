#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>

namespace fulmen::detail {

/// Whether `object` has another body for a virtual function than `plain` has. A step can stay in
/// two passes over memory only if it knows that no hook is going to look at the gradients.
///
/// C++ has no way to ask, so this reads the virtual tables as the Itanium ABI lays them out. On any
/// other platform the answer is yes, which is slower and always safe.
/// The plain body must not be inline, or another shared library may have its own copy.
template <class Base, class Function>
bool overrides([[maybe_unused]] const Base& object, [[maybe_unused]] const Base& plain,
               [[maybe_unused]] Function Base::* function) {
#if defined(__GXX_ABI_VERSION) && (defined(__x86_64__) || defined(__aarch64__)) && \
    !defined(__arm64e__)
  // The lowest bit marks a virtual function: in the first word on x86, and in the second on Arm.
  const auto [place, adjustment] = std::bit_cast<std::array<size_t, 2>>(function);
  if (adjustment > 1) return true;
  const auto body_in = [offset = place & ~size_t{1}](const void* instance) {
    const char* table = nullptr;
    std::memcpy(static_cast<void*>(&table), instance, sizeof table);
    const void* body = nullptr;
    std::memcpy(static_cast<void*>(&body), table + offset, sizeof body);
    return body;
  };
  return body_in(&object) != body_in(&plain);
#else
  return true;
#endif
}

}  // namespace fulmen::detail
