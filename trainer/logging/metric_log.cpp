#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/logging/metric_log.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr std::string_view kTrainersColumns[] = {"step",      "epoch",      "lr",
                                                 "grad_norm", "loss_scale", "step_skipped"};

}  // namespace

bool MetricLog::refuses_name(const std::string& name) {
  if (std::ranges::count(kTrainersColumns, name) == 0) return false;
  if (refused_names_.insert(name).second) {
    warn(fmt::format("log(\"{}\") is dropped: the trainer writes that column. Use another name.",
                     name));
  }
  return true;
}

void MetricLog::log(const std::string& name, double value, const at::Tensor& tensor,
                    const LogOptions& options) {
  if (!takes_logs || refuses_name(name)) return;
  LogEntry entry =
      loop != nullptr ? loop->entry_for(name, options) : LogEntry::for_own_row(name, options);
  const bool stays_on_device =
      tensor.defined() && backlog_.runs_ahead() && tensor.device() == device_;
  entry.value = tensor.defined() && !stays_on_device ? tensor.item<double>() : value;
  if (group_.is_job() || backlog_.runs_ahead()) {
    pending_.add(std::move(entry), stays_on_device ? tensor : at::Tensor());
  } else {
    file(entry, loop, row_step(), store.batches());
  }
}

void MetricLog::file(const LogEntry& entry, LoopMetrics* into, int64_t step, int64_t batches) {
  if (entry.prog_bar) bar_names_.insert(entry.name);
  if (into != nullptr && !entry.has_own_row) {
    into->file(entry, store, batches);
    return;
  }
  store.set(entry.name, entry.value, batches);
  if (entry.logger) write_row({{entry.name, entry.value}}, step);
}

void MetricLog::receive(const std::vector<std::string>& messages) {
  backlog_.add([this, shared = pending_.share(messages, group_, device_), into = loop,
                step = row_step(), batches = store.batches()] {
    for (const LogEntry& entry : shared.reduced()) file(entry, into, step, batches);
  });
}

void MetricLog::log_row(Metrics row, int64_t step) {
  std::erase_if(row, [this](const auto& entry) { return refuses_name(entry.first); });
  if (takes_logs) write_row(std::move(row), step);
}

void MetricLog::log_histogram(const std::string& name, const at::Tensor& values) {
  if (!values.defined())
    throw Error(fmt::format("log_histogram(\"{}\") was given an undefined tensor.", name));
  const Span span("writing logs");
  if (writes_rows && takes_logs) output_.write_histogram(name, values, row_step());
}

const Metrics& MetricLog::metrics(bool with_pending) {
  if (pending_.empty() || !with_pending) return store.latest();
  // A hook expects to find what was logged just before it, though the ranks have not met since.
  // The reduced values will replace these.
  LoopMetrics scratch = loop != nullptr ? *loop : LoopMetrics();
  for (const LogEntry& entry : pending_.own()) {
    if (entry.has_own_row) store.set(entry.name, entry.value, store.batches());
    scratch.file(entry, store, store.batches());
  }
  return store.latest();
}

void MetricLog::write_row(Metrics row, int64_t step) {
  if (row.empty() || !writes_rows) return;
  const Span span("writing logs");
  row["epoch"] = static_cast<double>(progress_.epoch);
  output_.write_row(row, step);
}

int64_t MetricLog::row_step() const {
  return step_.window_is_open() ? progress_.global_step
                                : std::max<int64_t>(progress_.global_step - 1, 0);
}

}  // namespace fulmen::detail
