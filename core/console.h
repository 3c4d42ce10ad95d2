#pragma once

#include <string>
#include <string_view>

namespace fulmen {

// Each of these writes a whole line, and first takes a progress bar off the screen.

/// A result, on stdout.
void print(std::string_view text);
/// Progress or advice, on stderr.
void note(std::string_view text);
/// Something that may be wrong, on stderr.
void warn(std::string_view text);

namespace detail {

/// Warns that "<option> has no effect <circumstance>.", if `is_unused`.
void warn_if_unused(bool is_unused, std::string_view option, std::string_view circumstance);

/// Drops all of the above from here on, so that a job's ranks speak as one.
void mute_console(bool muted);

/// Why a result could not be written to stdout since the last call, or "". A reader that has
/// closed its pipe, as `head` does, wanted no more.
std::string take_print_failure();

bool stderr_is_terminal();
/// Draws a line on the terminal that the next line replaces. Empty text clears it.
void show_status(std::string_view text);

}  // namespace detail
}  // namespace fulmen
