#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/core/text.h>

#include <algorithm>

namespace fulmen::detail {

ProgressNote::ProgressNote(std::string activity, size_t total)
    : activity_(std::move(activity)), total_(std::max<size_t>(total, 1)) {}

ProgressNote::~ProgressNote() {
  if (is_on_screen_) show_status("");
}

void ProgressNote::advance(size_t amount) {
  const std::scoped_lock lock(mutex_);
  done_ = std::min(done_ + amount, total_);
  if (Clock::now() < next_) return;
  const std::string text = printable(fmt::format("{}: {}%", activity_, 100 * done_ / total_));
  is_on_screen_ = stderr_is_terminal();
  if (is_on_screen_) {
    show_status(text);
  } else {
    note(text);
  }
  next_ = Clock::now() + std::chrono::milliseconds(is_on_screen_ ? 200 : 10'000);
}

}  // namespace fulmen::detail
