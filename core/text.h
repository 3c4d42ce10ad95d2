#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

namespace fulmen::detail {

std::string lowercase(std::string_view text);

std::vector<std::string> split(std::string_view text, char separator);

/// "Did you mean 'x'?" for the candidate that `typed` is a slip of, or "" when none is close.
std::string did_you_mean(std::string_view typed, const std::vector<std::string>& candidates);

/// `did_you_mean`, or else all of the candidates.
std::string suggest(std::string_view typed, const std::vector<std::string>& candidates);

/// A class's name as its author wrote it, without namespaces.
std::string class_name(const std::type_info& type);

/// An exception's message, without the stack trace that LibTorch adds to its own.
std::string message_of(const std::exception& error);

/// Rows in aligned columns, without a line break at the end.
std::string table(const std::vector<std::vector<std::string>>& rows);

/// Replaces control characters and invalid UTF-8, which would garble a terminal, with U+FFFD.
std::string printable(std::string_view bytes);

}  // namespace fulmen::detail
