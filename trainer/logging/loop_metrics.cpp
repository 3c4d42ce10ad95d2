#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/trainer/logging/loop_metrics.h>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr std::string_view kLoaderMark = "/dataloader_idx_";

// As in Lightning: "loss_step/dataloader_idx_0".
std::string with_ending(std::string name, std::string_view ending) {
  return name.insert(std::min(name.rfind(kLoaderMark), name.size()), ending);
}

}  // namespace

LogEntry LogEntry::for_own_row(const std::string& name, const LogOptions& options) {
  return {.name = name,
          .weight = static_cast<double>(options.batch_size.value_or(1)),
          .reduce = options.reduce,
          .has_own_row = true,
          .logger = options.logger,
          .prog_bar = options.prog_bar};
}

void Reduced::add(double next, double next_weight) {
  if (reduce == Reduce::mean) {
    value += next * next_weight;
  } else if (reduce == Reduce::sum) {
    value += next;
  } else if (weight == 0 || std::isnan(next) ||
             (reduce == Reduce::min ? next < value : next > value)) {
    value = next;
  }
  weight += next_weight;
}

LogEntry LoopMetrics::entry_for(const std::string& name, const LogOptions& options,
                                std::optional<int64_t> batch_size) const {
  const bool in_batch = batch_size.has_value();
  const bool per_step_by_default = is_training_ && in_batch;
  const bool on_step = options.on_step.value_or(per_step_by_default);
  const bool on_epoch = options.on_epoch.value_or(!per_step_by_default);
  const auto refuse = [&](std::string_view problem) {
    throw Error(fmt::format("log(\"{}\"): {}.", name, problem));
  };
  if (!on_step && !on_epoch) refuse("on_step and on_epoch are both false. Set one of them");
  if (on_step && !in_batch) refuse("there is no step outside a batch. Leave on_step unset here");
  if (options.batch_size && *options.batch_size < 0) refuse("batch_size must be 0 or more");

  // What a rank without samples logs does not count, whatever size it claims.
  const int64_t weight = batch_size == 0 ? 0 : options.batch_size.value_or(batch_size.value_or(1));
  const bool names_loader = loader_ && in_batch && options.add_dataloader_idx;
  return {.name = names_loader ? fmt::format("{}{}{}", name, kLoaderMark, *loader_) : name,
          .weight = static_cast<double>(weight),
          .reduce = options.reduce,
          .on_step = on_step,
          .on_epoch = on_epoch,
          .in_batch = in_batch,
          .logger = options.logger,
          .prog_bar = options.prog_bar};
}

void LoopMetrics::record(const LogEntry& entry, MetricStore& store, int64_t batches) {
  const std::string& name = entry.name;
  if (entry.on_step) {
    const std::string key = entry.on_epoch ? with_ending(name, "_step") : name;
    for (const std::string& each : {name, key}) store.set(each, entry.value, batches);
    if (entry.logger) step_row_[key] = entry.value;
  }
  if (!entry.on_epoch || entry.weight == 0) return;
  const Sum fresh{{.reduce = entry.reduce}, entry.logger, entry.on_step};
  Sum& sum = sums_.try_emplace(name, fresh).first->second;
  sum.add(entry.value, entry.weight);
  if (!entry.in_batch) store.set(name, sum.result(), batches);
}

void LoopMetrics::record(const EpochMetrics::Result& result) {
  for (const auto& [name, value] : result.values)
    sums_[name] = {{value, 1}, result.for_logger, result.also_per_step};
}

Metrics LoopMetrics::publish_epoch(MetricStore& store) const {
  Metrics row;
  for (const auto& [name, sum] : sums_) {
    const std::string key = sum.also_per_step ? with_ending(name, "_epoch") : name;
    for (const std::string& each : {name, key}) store.set(each, sum.result(), store.batches());
    if (sum.for_logger) row[key] = sum.result();
  }
  return row;
}

State LoopMetrics::state_dict() const {
  State state;
  state.set_part("step", to_state(step_row_));
  for (const auto& [name, sum] : sums_) {
    const std::vector<double> fields = {sum.value, sum.weight, static_cast<double>(sum.reduce),
                                        sum.for_logger ? 1.0 : 0.0, sum.also_per_step ? 1.0 : 0.0};
    state.set_tensor("epoch." + name, at::tensor(fields, at::kDouble));
  }
  return state;
}

void LoopMetrics::load_state_dict(const State& state) {
  step_row_ = to_metrics(state.part("step"));
  sums_.clear();
  const State sums = state.part("epoch");
  for (const auto& [name, fields] : sums.tensors()) {
    sums_[name] = {{fields[0].item<double>(), fields[1].item<double>(),
                    static_cast<Reduce>(fields[2].item<uint8_t>())},
                   fields[3].item<bool>(),
                   fields[4].item<bool>()};
  }
}

}  // namespace fulmen::detail
