#pragma once

#include <fulmen/core/log_file.h>

#include <chrono>
#include <map>
#include <optional>
#include <typeindex>
#include <vector>

namespace fulmen::detail {

/// Times the spans that begin on this thread while it lives.
class Profiler {
 public:
  Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// Also keeps each span, for `write_trace`.
  void keep_trace() { keeps_trace_ = true; }
  /// Writes the spans so far to a file in Chrome's trace format, and adds the later ones to it.
  void write_trace(const std::filesystem::path& path);
  /// Completes that file. Returns its path, or an empty one.
  std::filesystem::path finish_trace();

  /// A table of where the time has gone.
  std::string summary() const;

 private:
  friend class Span;
  using Clock = std::chrono::steady_clock;

  struct Totals {
    std::string label;
    std::string label_as_json;
    int64_t calls = 0;
    Clock::duration all{};
    Clock::duration own{};
  };
  struct OpenSpan {
    Totals* totals;
    Clock::time_point start;
    Clock::duration inner{};
  };

  void begin(std::string_view name, const std::type_info& owner);
  void end();
  void flush_trace();

  inline static thread_local Profiler* current_ = nullptr;
  Profiler* outer_;
  Clock::time_point start_ = Clock::now();
  std::map<std::pair<std::string_view, std::type_index>, Totals> totals_;
  std::vector<OpenSpan> open_;

  bool keeps_trace_ = false;
  std::string trace_ = "[";
  std::filesystem::path trace_path_;
  std::optional<LogFile> trace_file_;
};

/// A stretch of time that a Profiler, if there is one, counts under this name and class.
class [[nodiscard]] Span {
 public:
  /// Shows spans to an outside profiler too.
  struct Marker {
    void (*begin)(std::string_view name);
    void (*end)();
  };
  static void set_marker(const Marker* marker) { thread_marker_ = marker; }

  /// `name` must last for good.
  explicit Span(std::string_view name, const std::type_info& owner = typeid(void))
      : profiler_(Profiler::current_), marker_(thread_marker_) {
    if (marker_ != nullptr) marker_->begin(name);
    if (profiler_ != nullptr) profiler_->begin(name, owner);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (profiler_ != nullptr) profiler_->end();
    if (marker_ != nullptr) marker_->end();
  }

 private:
  inline static thread_local const Marker* thread_marker_ = nullptr;
  Profiler* profiler_;
  const Marker* marker_;
};

}  // namespace fulmen::detail
