#include <fulmen/core/console.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <sys/ioctl.h>
#include <unistd.h>

namespace fulmen {
namespace {

std::atomic<bool> console_is_muted = false;
std::atomic<int> print_failure = 0;

void show(std::FILE* stream, const std::string& text, bool is_status) {
  if (console_is_muted) return;
  static std::mutex mutex;
  static bool status_on_screen = false;
  const std::scoped_lock lock(mutex);
  if (status_on_screen) std::fputs("\r\033[K", stderr);
  const bool is_written =
      std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  if (!is_written && stream == stdout && errno != EPIPE) print_failure = errno;
  status_on_screen = is_status && !text.empty();
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 120;
}

}  // namespace

void print(std::string_view text) { show(stdout, std::string(text) + '\n', false); }
void note(std::string_view text) { show(stderr, std::string(text) + '\n', false); }
void warn(std::string_view text) { note("warning: " + std::string(text)); }

void detail::warn_if_unused(bool is_unused, std::string_view option,
                            std::string_view circumstance) {
  if (is_unused) warn(std::string(option) + " has no effect " + std::string(circumstance) + ".");
}

void detail::mute_console(bool muted) { console_is_muted = muted; }

std::string detail::take_print_failure() {
  const int cause = print_failure.exchange(0);
  return cause != 0 ? std::strerror(cause) : "";
}

bool detail::stderr_is_terminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

void detail::show_status(std::string_view text) {
  // A line that wraps could not be erased.
  show(stderr, std::string(text.substr(0, terminal_width() - 1)), true);
}

}  // namespace fulmen
