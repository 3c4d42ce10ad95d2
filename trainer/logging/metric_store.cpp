#include <fulmen/trainer/logging/metric_store.h>

namespace fulmen::detail {

void MetricStore::set(const std::string& name, double value, int64_t batches) {
  latest_[name] = value;
  measured_at_[name] = batches;
}

std::optional<Measurement> MetricStore::find(const std::string& name) const {
  if (!latest_.contains(name)) return std::nullopt;
  const int64_t batches = measured_at_.at(name);
  return Measurement{latest_.at(name), batches, batches == batches_};
}

State MetricStore::state_dict() const {
  State state;
  state.set_part("latest", to_state(latest_));
  for (const auto& [name, batches] : measured_at_) state.set_integer("batches." + name, batches);
  return state;
}

void MetricStore::load_state_dict(const State& state) {
  for (const auto& [name, value] : to_metrics(state.part("latest")))
    set(name, value, state.integer("batches." + name));
}

State to_state(const Metrics& metrics) {
  State state;
  for (const auto& [name, value] : metrics) state.set_number(name, value);
  return state;
}

Metrics to_metrics(const State& state) {
  Metrics metrics;
  for (const auto& [name, value] : state.tensors()) metrics[name] = value.item<double>();
  return metrics;
}

}  // namespace fulmen::detail
