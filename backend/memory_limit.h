#pragma once

#include <functional>
#include <optional>
#include <string>

namespace fulmen::detail {

/// Throws Error if the machine or the container cannot give the process `bytes` more, with
/// `reserve` left over, even after `free_up` has been called.
void require_memory(size_t bytes, size_t reserve, const std::function<void()>& free_up);

/// A message for people, if the error is a failure to get memory.
std::optional<std::string> out_of_memory_message(const std::exception& error);

}  // namespace fulmen::detail
