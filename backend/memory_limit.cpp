#include <fmt/format.h>
#include <fulmen/backend/memory_limit.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>

#include <filesystem>
#include <fstream>

namespace fulmen::detail {
namespace {

constexpr std::string_view kMemoryAdvice =
    "Use a smaller model, or a smaller batch_size with accumulate_grad_batches.";

// The number after `key` in a file of the kernel's, or the first one. 0 if there is none.
double number_in(const std::filesystem::path& file, std::string_view key = "") {
  std::ifstream stream(file);
  for (std::string word; !key.empty() && stream >> word && word != key;) {
  }
  double number = 0;
  stream >> number;
  return number;
}

// The tightest limit on the process's control group and those above it, in either version's files.
double container_limit() {
  double limit = std::numeric_limits<double>::infinity();
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    const std::filesystem::path root = std::filesystem::path("/sys/fs/cgroup") / fields[1];
    for (auto group = std::filesystem::path(fields[2]).relative_path();;
         group = group.parent_path()) {
      const double own =
          number_in(root / group / (fields[1].empty() ? "memory.max" : "memory.limit_in_bytes"));
      if (own > 0) limit = std::min(limit, own);
      if (group.empty()) break;
    }
  }
  return limit;
}

// What is needed and what can be had, if the first is more.
std::optional<std::pair<double, double>> shortfall(size_t bytes, size_t reserve) {
  const auto system = [](std::string_view key) { return 1024 * number_in("/proc/meminfo", key); };
  static const double kTotal = system("MemTotal:");
  static const double kContainer = container_limit() + system("SwapTotal:");
  const double used = 1024 * number_in("/proc/self/status", "RssAnon:");
  const double wanted = used + static_cast<double>(bytes);
  // Memory that others hold may be given back, so a modest process is never refused.
  if (kTotal == 0 || wanted < std::min(kTotal, kContainer) / 2) return std::nullopt;
  const double limit = std::min(kContainer, used + system("MemAvailable:") + system("SwapFree:"));
  const double needed = wanted + static_cast<double>(reserve);
  return needed < limit ? std::nullopt : std::optional(std::pair(needed, limit));
}

}  // namespace

void require_memory(size_t bytes, size_t reserve, const std::function<void()>& free_up) {
  if (!shortfall(bytes, reserve)) return;
  free_up();
  if (const auto missing = shortfall(bytes, reserve)) {
    throw Error(
        fmt::format("out of memory: the run needs at least {:.1f} GB, and can have {:.1f} GB. {}",
                    missing->first / 1e9, missing->second / 1e9, kMemoryAdvice));
  }
}

std::optional<std::string> out_of_memory_message(const std::exception& error) {
  const std::string text = message_of(error);
  const bool is_one = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                      text.find("can't allocate memory") != std::string::npos ||
                      text.find("size calculation overflowed") != std::string::npos ||
                      text.find("integer multiplication overflow") != std::string::npos;
  if (!is_one) return std::nullopt;
  return fmt::format("out of memory: the run needs more than the system grants it. {}",
                     kMemoryAdvice);
}

}  // namespace fulmen::detail
