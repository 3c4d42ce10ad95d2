#pragma once

#include <exception>
#include <optional>
#include <string>

namespace c10 {
struct Allocator;
}

namespace fulmen::detail {

/// Linux grants more memory than it has, and kills the process without a word once that is used.
/// While this lives, a tensor that would lead there is refused with an Error.
class MemoryGuard {
 public:
  MemoryGuard();
  MemoryGuard(const MemoryGuard&) = delete;
  MemoryGuard& operator=(const MemoryGuard&) = delete;
  ~MemoryGuard();

 private:
  c10::Allocator* previous_;
};

/// A message for people, if the error is a failure to get memory.
std::optional<std::string> out_of_memory_message(const std::exception& error);

}  // namespace fulmen::detail
