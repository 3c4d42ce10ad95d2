#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/profiler.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace fulmen::detail {
namespace {

constexpr size_t kTraceBufferBytes = size_t{1} << 20U;

double seconds_in(std::chrono::duration<double> time) { return time.count(); }

std::string as_json(const std::string& label) {
  std::string text = printable(label);
  std::ranges::replace_if(text, [](char letter) { return letter == '\n' || letter == '\t'; }, ' ');
  return (std::ostringstream() << std::quoted(text)).str();
}

}  // namespace

Profiler::Profiler() : outer_(std::exchange(current_, this)) {}
Profiler::~Profiler() { current_ = outer_; }

void Profiler::begin(std::string_view name, const std::type_info& owner) {
  Totals& totals = totals_[{name, owner}];
  if (totals.label.empty()) {
    totals.label =
        owner == typeid(void) ? std::string(name) : fmt::format("{}::{}", class_name(owner), name);
    totals.label_as_json = as_json(totals.label);
  }
  open_.push_back({&totals, Clock::now()});
}

void Profiler::end() {
  const auto [totals, start, inner] = open_.back();
  const Clock::duration time = Clock::now() - start;
  open_.pop_back();
  ++totals->calls;
  totals->all += time;
  totals->own += time - inner;
  if (!open_.empty()) open_.back().inner += time;
  if (!keeps_trace_) return;
  fmt::format_to(std::back_inserter(trace_),
                 R"({{"name":{},"ph":"X","pid":0,"tid":0,"ts":{:.3f},"dur":{:.3f}}},)"
                 "\n",
                 totals->label_as_json, 1e6 * seconds_in(start - start_), 1e6 * seconds_in(time));
  if (trace_.size() >= kTraceBufferBytes && !trace_path_.empty()) flush_trace();
}

void Profiler::write_trace(const std::filesystem::path& path) {
  trace_path_ = path;
  flush_trace();
}

// A trace is not worth a run, so a failure only ends the trace.
void Profiler::flush_trace() {
  try {
    if (!trace_file_) trace_file_.emplace(trace_path_, "");
    trace_file_->append(trace_);
  } catch (const std::exception& error) {
    warn(std::string("the trace ends here: ") + error.what());
    trace_path_.clear();
    keeps_trace_ = false;
  }
  trace_.clear();
}

std::filesystem::path Profiler::finish_trace() {
  if (trace_path_.empty()) return {};
  trace_ += R"({"name":"process_name","ph":"M","pid":0,"args":{"name":"fulmen"}}])"
            "\n";
  flush_trace();
  keeps_trace_ = false;
  return trace_path_;
}

std::string Profiler::summary() const {
  const double whole = seconds_in(Clock::now() - start_);
  std::vector<Totals> sorted;
  double rest = whole;
  for (const auto& [key, totals] : totals_) {
    if (totals.calls > 0) sorted.push_back(totals);
    rest -= seconds_in(totals.own);
  }
  std::ranges::sort(sorted, std::greater(), &Totals::own);
  const auto share = [whole](double seconds) {
    return fmt::format("{:5.1f}%", 100 * seconds / whole);
  };
  const auto as_seconds = [](double seconds) { return fmt::format("{:9.4f}", seconds); };
  std::vector<std::vector<std::string>> rows = {
      {"Action", "   Calls", "Mean (ms)", "Total (s)", "  Own (s)", " Share"}};
  for (const Totals& totals : sorted) {
    const double all = seconds_in(totals.all);
    rows.push_back({totals.label, fmt::format("{:8}", totals.calls),
                    as_seconds(1000 * all / static_cast<double>(totals.calls)), as_seconds(all),
                    as_seconds(seconds_in(totals.own)), share(seconds_in(totals.own))});
  }
  rows.push_back({"everything else", "", "", "", as_seconds(rest), share(rest)});
  return fmt::format(
      "Profile of {:.3f} s. Own time and share leave out the actions inside an action.\n{}", whole,
      table(rows));
}

}  // namespace fulmen::detail
