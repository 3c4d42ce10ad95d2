// The part of a Run that takes logged values to the metrics and the loggers.
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/run.h>

#include <algorithm>

namespace fulmen {

void Context::log(const std::string& name, const at::Tensor& value, const LogOptions& options) {
  if (!value.defined() || value.numel() != 1) {
    throw Error(
        fmt::format("log(\"{}\"): the tensor holds {} values. Reduce it to one, as with mean().",
                    name, value.defined() ? value.numel() : 0));
  }
  record(name, 0, value, options);
}

namespace detail {
namespace {

constexpr std::string_view kTrainersColumns[] = {"step",      "epoch",      "lr",
                                                 "grad_norm", "loss_scale", "step_skipped"};

}  // namespace

bool Run::refuses_name(const std::string& name) {
  if (std::ranges::count(kTrainersColumns, name) == 0) return false;
  if (refused_names_.insert(name).second) {
    warn(fmt::format("log(\"{}\") is dropped: the trainer writes that column. Use another name.",
                     name));
  }
  return true;
}

void Run::record(const std::string& name, double value, const at::Tensor& tensor,
                 const LogOptions& options) {
  if (status_.drops_logs || refuses_name(name)) return;
  LogEntry entry = status_.loop_metrics != nullptr
                       ? status_.loop_metrics->entry_for(name, options, status_.in_training)
                       : LogEntry::for_own_row(name, options);
  const bool stays_on_device =
      tensor.defined() && backlog_.runs_ahead() && tensor.device() == device();
  entry.value = tensor.defined() && !stays_on_device ? tensor.item<double>() : value;
  if (defers_logs()) {
    pending_logs_.add(std::move(entry), stays_on_device ? tensor : at::Tensor());
  } else {
    file(entry, status_.loop_metrics, row_step(), status_.metrics.batches());
  }
}

void Run::file(const LogEntry& entry, LoopMetrics* loop, int64_t step, int64_t batches) {
  if (entry.prog_bar) progress_bar_names_.insert(entry.name);
  if (loop != nullptr && !entry.has_own_row) {
    loop->file(entry, status_.metrics, batches);
    return;
  }
  status_.metrics.set(entry.name, entry.value, batches);
  if (entry.logger) write_row({{entry.name, entry.value}}, step);
}

void Run::file_later(SharedLogs logs) {
  backlog_.add([this, shared = std::move(logs), loop = status_.loop_metrics, step = row_step(),
                batches = status_.metrics.batches()] {
    for (const LogEntry& entry : shared.reduced()) file(entry, loop, step, batches);
  });
}

void Run::log_row(Metrics row, int64_t step) {
  std::erase_if(row, [this](const auto& entry) { return refuses_name(entry.first); });
  if (!status_.drops_logs) write_row(std::move(row), step);
}

void Run::log_histogram(const std::string& name, const at::Tensor& values) {
  if (!values.defined())
    throw Error(fmt::format("log_histogram(\"{}\") was given an undefined tensor.", name));
  const Span span("writing logs");
  if (!status_.sanity_checking && !status_.drops_logs)
    equipment_.output.write_histogram(name, values, row_step());
}

const Metrics& Run::metrics() const {
  catch_up();
  MetricStore& store = status_.metrics;
  if (pending_logs_.empty() || is_glancing_) return store.latest();
  // A hook expects to find what was logged just before it, though the ranks have not met since.
  // The reduced values will replace these.
  LoopMetrics loop = status_.loop_metrics != nullptr ? *status_.loop_metrics : LoopMetrics();
  for (const LogEntry& entry : pending_logs_.own()) {
    if (entry.has_own_row) store.set(entry.name, entry.value, store.batches());
    loop.file(entry, store, store.batches());
  }
  return store.latest();
}

std::optional<Measurement> Run::measurement(const std::string& name) const {
  return metrics().contains(name) ? status_.metrics.find(name) : std::nullopt;
}

Metrics Run::progress_bar_metrics() const {
  Metrics shown = metrics();
  std::erase_if(shown,
                [&](const auto& entry) { return !progress_bar_names_.contains(entry.first); });
  return shown;
}

void Run::write_row(Metrics row, int64_t step) {
  if (row.empty() || status_.sanity_checking) return;
  const Span span("writing logs");
  row["epoch"] = static_cast<double>(status_.epoch);
  equipment_.output.write_row(row, step);
}

void Run::write_skip(const StepOutcome& outcome, int64_t step) {
  if (options().logger && is_global_zero()) equipment_.output.write_skip(outcome, step);
}

int64_t Run::row_step() const {
  return stepper().window_is_open() ? status_.global_step
                                    : std::max<int64_t>(status_.global_step - 1, 0);
}

}  // namespace detail
}  // namespace fulmen
