#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/distributed/group.h>
#include <fulmen/distributed/message.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/trainer/logging/epoch_metrics.h>
#include <fulmen/trainer/logging/metric_store.h>

#include <ranges>

namespace fulmen::detail {
namespace {

// Names may hold dots, so they are numbered.
void for_each_saved(const State& of_rank,
                    const std::function<void(const std::string&, const State&)>& take) {
  for (size_t place = 0; of_rank.contains(fmt::format("{}.name", place)); ++place) {
    const State entry = of_rank.part(std::to_string(place));
    take(entry.text("name"), entry);
  }
}

MetricState metric_state_in(const State& entry) {
  MetricState state;
  state.load_state_dict(entry);
  return state;
}

std::vector<double> numbers_in(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kCPU, at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

std::vector<std::string> labels_for(int64_t count, const std::vector<std::string>& classes) {
  std::vector<std::string> labels(count);
  for (int64_t label = 0; label < count; ++label)
    labels[label] = std::ssize(classes) == count ? classes[label] : std::to_string(label);
  return labels;
}

void fill_result(EpochMetrics::Result& result, const std::string& name, const Metric& metric,
                 const MetricState& state, const std::vector<std::string>& classes) {
  const at::Tensor value = metric.compute(state);
  if (!value.defined() || value.dim() > 2) {
    throw Error(
        fmt::format("log(\"{}\"): compute must return a number, a vector or a matrix.", name));
  }
  if (value.dim() == 2) {
    result.plot = Plot{.labels = labels_for(std::max(value.size(0), value.size(1)), classes)};
    for (const at::Tensor& row : value.unbind()) result.plot->rows.push_back(numbers_in(row));
  } else if (value.numel() == 1) {
    result.values[name] = value.item<double>();
  } else {
    for (int64_t place = 0; const std::string& label : labels_for(value.numel(), classes))
      result.values[fmt::format("{}/{}", name, label)] = value[place++].item<double>();
  }
  const std::optional<MetricCurves> curves = metric.curves(state);
  if (!curves) return;
  result.plot =
      Plot{curves->x_label, curves->y_label, labels_for(std::ssize(curves->lines), classes)};
  for (const at::Tensor& line : curves->lines) result.plot->rows.push_back(numbers_in(line));
}

}  // namespace

void EpochMetrics::update(const std::string& name, std::shared_ptr<const Metric> metric,
                          const at::Tensor& preds, const at::Tensor& target, const Result& flags) {
  const c10::NoGradGuard no_grad;
  const AutocastGuard no_autocast(preds.device().type(), std::nullopt);
  Entry& entry = entries_[name];
  entry.metric = std::move(metric);
  entry.flags = flags;
  const bool is_narrow = c10::isReducedFloatingType(preds.scalar_type());
  entry.metric->update(entry.state, is_narrow ? preds.to(at::kFloat) : preds.detach(),
                       target.detach());
  has_changed_ = true;
}

std::vector<State> EpochMetrics::states_by_rank(Group& group) const {
  State own;
  for (size_t place = 0; const auto& [name, entry] : entries_) {
    State saved = entry.state.state_dict();
    saved.set_text("name", name);
    own.set_part(std::to_string(place++), saved);
  }
  if (!group.is_job()) return {own};
  std::vector<State> all;
  for (const std::string& message : group.exchange("metrics", MessageWriter().state(own).bytes()))
    all.push_back(MessageReader(message).state());
  return all;
}

std::map<std::string, EpochMetrics::Result> EpochMetrics::compute(
    Group& group, const std::vector<std::string>& classes) {
  std::map<std::string, Result> results;
  if (!group.any("metrics", std::exchange(has_changed_, false))) return results;
  std::map<std::string, MetricState> totals;
  for (const State& of_rank : states_by_rank(group)) {
    for_each_saved(of_rank, [&](const std::string& name, const State& entry) {
      totals[name].merge(metric_state_in(entry));
    });
  }
  // A rank that has had no samples has no Metric to compute with, so the values go round too.
  MessageWriter own;
  for (const auto& [name, entry] : entries_) {
    if (!entry.metric) continue;
    Result& result = results[name] = entry.flags;
    fill_result(result, name, *entry.metric, totals.at(name), classes);
    own.text(name).state(to_state(result.values));
    own.number(result.for_logger).number(result.also_per_step);
  }
  const std::vector<std::string> messages = group.exchange("metrics", own.bytes());
  for (const std::string& message : std::views::reverse(messages)) {
    for (MessageReader reader(message); !reader.at_end();) {
      Result& result = results[reader.text()];
      result.values = to_metrics(reader.state());
      result.for_logger = reader.number<bool>();
      result.also_per_step = reader.number<bool>();
    }
  }
  return results;
}

State EpochMetrics::state_of_all_ranks(Group& group) const {
  State state;
  const std::vector<State> all = states_by_rank(group);
  for (size_t rank = 0; rank < all.size(); ++rank) state.set_part(std::to_string(rank), all[rank]);
  if (!state.empty()) state.set_integer("ranks", group.size());
  return state;
}

void EpochMetrics::load(const State& state, const Group& group) {
  entries_.clear();
  if (state.empty()) return;
  for (int64_t rank = group.rank(); rank < state.integer("ranks"); rank += group.size()) {
    for_each_saved(state.part(std::to_string(rank)),
                   [&](const std::string& name, const State& entry) {
                     entries_[name].state.merge(metric_state_in(entry));
                   });
  }
}

}  // namespace fulmen::detail
