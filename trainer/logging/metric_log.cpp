#include <fmt/format.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/logging/metric_log.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr std::string_view kTrainersColumns[] = {"step",      "epoch",      "lr",
                                                 "grad_norm", "loss_scale", "step_skipped"};

}  // namespace

MetricLog::MetricLog(RunOutput& output, Group& group, c10::Device device, Backlog& backlog,
                     const Progress& progress, const Window& window)
    : output_(output),
      group_(group),
      device_(device),
      backlog_(backlog),
      progress_(progress),
      window_(window) {
  backlog.set_binder([this](Backlog::Work work) {
    return [this, then = moment(), work = std::move(work)] {
      const Assignment as_it_was(late_, then);
      work();
    };
  });
}

MetricLog::Moment MetricLog::moment() const {
  if (late_) return *late_;
  return {loop, loop != nullptr ? loop->batch_size() : std::nullopt,
          std::max<int64_t>(progress_.global_step - (window_.is_open() ? 0 : 1), 0),
          store.batches()};
}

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
  if (late_ && group_.is_job()) {
    throw Error(fmt::format(
        "log(\"{}\") came after the ranks had pooled that step's values, since a GPU runs ahead. "
        "Log the tensor in the hook itself, or use log_row.",
        name));
  }
  const Moment now = moment();
  LogEntry entry = now.loop != nullptr ? now.loop->entry_for(name, options, now.batch_size)
                                       : LogEntry::for_own_row(name, options);
  const bool runs_ahead = backlog_.runs_ahead() && !late_;
  const bool stays_on_device = runs_ahead && tensor.defined() && tensor.device() == device_;
  entry.value = tensor.defined() && !stays_on_device ? tensor.item<double>() : value;
  if (group_.is_job() || runs_ahead) {
    pending_.add(std::move(entry), stays_on_device ? tensor : at::Tensor());
  } else {
    record(entry);
  }
}

void MetricLog::log(const std::string& name, std::shared_ptr<const Metric> metric,
                    const at::Tensor& preds, const at::Tensor& target, LogOptions options) {
  if (!takes_logs || refuses_name(name)) return;
  if (loop == nullptr) {
    throw Error(fmt::format(
        "log(\"{}\"): a Metric is computed over an epoch, and none is running. Log it in a step.",
        name));
  }
  options.on_step = options.on_step.value_or(false);
  options.on_epoch = options.on_epoch.value_or(true);
  const LogEntry entry = loop->entry_for(name, options, moment().batch_size);
  if (entry.weight == 0) return;
  if (entry.prog_bar) bar_names_.insert(entry.name);
  if (entry.on_step) {
    options.on_epoch = false;
    const at::Tensor value = (*metric)(preds, target);
    if (value.numel() != 1)
      throw Error(fmt::format("log(\"{}\"): on_step is for a metric that is one number.", name));
    log(entry.on_epoch ? name + "_step" : name, value.item<double>(), {}, options);
  }
  if (!entry.on_epoch) return;
  loop->with_state->update(entry.name, std::move(metric), preds, target,
                           {.for_logger = entry.logger, .also_per_step = entry.on_step});
}

void MetricLog::compute_epoch(LoopMetrics& of_loop) {
  Plots plots;
  for (auto& [name, result] : of_loop.with_state->compute(group_, classes)) {
    of_loop.record(result);
    if (result.plot && result.for_logger) plots[name] = std::move(*result.plot);
  }
  if (writes_rows) output_.write_plots(std::move(plots));
}

Metrics MetricLog::publish_epoch(LoopMetrics& of_loop) {
  compute_epoch(of_loop);
  return of_loop.publish_epoch(store);
}

void MetricLog::record(const LogEntry& entry) {
  const Moment now = moment();
  if (entry.prog_bar) bar_names_.insert(entry.name);
  if (now.loop != nullptr && !entry.has_own_row) {
    now.loop->record(entry, store, now.batches);
    return;
  }
  store.set(entry.name, entry.value, now.batches);
  if (entry.logger) write_row({{entry.name, entry.value}}, now.step);
}

void MetricLog::receive(const std::vector<std::string>& messages) {
  backlog_.add([this, shared = pending_.share(messages, group_, device_)] {
    for (const LogEntry& entry : shared.reduced()) record(entry);
  });
}

void MetricLog::log_row(Metrics row, int64_t step) {
  std::erase_if(row, [this](const auto& entry) { return refuses_name(entry.first); });
  if (takes_logs) backlog_.add([this, row = std::move(row), step] { write_row(row, step); });
}

void MetricLog::log_histogram(const std::string& name, const at::Tensor& values) {
  if (!values.defined())
    throw Error(fmt::format("log_histogram(\"{}\") was given an undefined tensor.", name));
  if (!writes_rows || !takes_logs) return;
  backlog_.add([this, name, copy = Readback(values.to_dense())] {
    const Span span("writing logs");
    output_.write_histogram(name, copy.wait(), moment().step);
  });
}

const Metrics& MetricLog::metrics(bool with_pending) {
  if (pending_.empty() || !with_pending) return store.latest();
  // A hook expects to find what was logged just before it, though the ranks have not met since.
  // The reduced values will replace these.
  LoopMetrics scratch = loop != nullptr ? *loop : LoopMetrics();
  for (const LogEntry& entry : pending_.own()) {
    if (entry.has_own_row) store.set(entry.name, entry.value, store.batches());
    scratch.record(entry, store, store.batches());
  }
  return store.latest();
}

void MetricLog::write_row(Metrics row, int64_t step) {
  if (row.empty() || !writes_rows) return;
  const Span span("writing logs");
  row["epoch"] = static_cast<double>(progress_.epoch);
  output_.write_row(row, step);
}

}  // namespace fulmen::detail
