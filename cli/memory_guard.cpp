#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>
#include <fulmen/cli/heap.h>
#include <fulmen/cli/memory_guard.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>

#include <atomic>
#include <filesystem>
#include <fstream>

namespace fulmen::detail {
namespace {

constexpr std::string_view kMemoryAdvice =
    "Use a smaller model, or a smaller batch_size with accumulate_grad_batches.";
// Memory is looked at once for this many bytes of tensors, and twice as many must be left.
constexpr size_t kBytesPerCheck = size_t{128} << 20U;
// What a small tensor and the module around it take besides.
constexpr size_t kBytesPerTensor = 4096;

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
std::optional<std::pair<double, double>> shortfall(size_t bytes) {
  const auto system = [](std::string_view key) { return 1024 * number_in("/proc/meminfo", key); };
  static const double kTotal = system("MemTotal:");
  static const double kContainer = container_limit() + system("SwapTotal:");
  const double used = 1024 * number_in("/proc/self/status", "RssAnon:");
  const double wanted = used + static_cast<double>(bytes);
  // Memory that others hold may be given back, so a modest process is never refused.
  if (kTotal == 0 || wanted < std::min(kTotal, kContainer) / 2) return std::nullopt;
  const double limit = std::min(kContainer, used + system("MemAvailable:") + system("SwapFree:"));
  const double needed = wanted + 2 * kBytesPerCheck;
  return needed < limit ? std::nullopt : std::optional(std::pair(needed, limit));
}

void refuse_if_it_cannot_fit(size_t bytes) {
  if (!shortfall(bytes)) return;
  release_freed_memory();
  if (const auto missing = shortfall(bytes)) {
    throw Error(
        fmt::format("out of memory: the run needs at least {:.1f} GB, and can have {:.1f} GB. {}",
                    missing->first / 1e9, missing->second / 1e9, kMemoryAdvice));
  }
}

struct GuardedAllocator final : c10::Allocator {
  static GuardedAllocator& instance() {
    // Never destroyed, since a tensor with static storage may outlive it.
    static auto* const kInstance = new GuardedAllocator;
    return *kInstance;
  }

  c10::DataPtr allocate(size_t size) override {
    unchecked += size + kBytesPerTensor;
    if (unchecked >= kBytesPerCheck) {
      unchecked = 0;
      refuse_if_it_cannot_fit(size);
    }
    return inner->allocate(size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  c10::Allocator* inner = nullptr;
  std::atomic<size_t> unchecked = 0;
};

}  // namespace

MemoryGuard::MemoryGuard() : previous_(c10::GetCPUAllocator()) {
  GuardedAllocator& guarded = GuardedAllocator::instance();
  if (previous_ != &guarded) guarded.inner = previous_;
  c10::SetCPUAllocator(&guarded);
}

MemoryGuard::~MemoryGuard() { c10::SetCPUAllocator(previous_); }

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
