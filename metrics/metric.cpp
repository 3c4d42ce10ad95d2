#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/metrics/metric.h>

namespace fulmen {

void MetricState::add(const std::string& name, const at::Tensor& value) {
  const at::Tensor wide = value.detach().to(value.is_floating_point() ? at::kDouble : at::kLong,
                                            /*non_blocking=*/false, /*copy=*/true);
  const auto [sum, is_new] = sums_.try_emplace(name, wide);
  if (is_new) return;
  if (sum->second.sizes() != wide.sizes()) {
    throw Error(fmt::format(
        "a metric's sum '{}' has the shape [{}], and then gets [{}]. Keep the number of classes or "
        "outputs the same in all batches.",
        name, fmt::join(sum->second.sizes(), ", "), fmt::join(wide.sizes(), ", ")));
  }
  // Not in place, since copies of the state share their tensors.
  sum->second = sum->second.to(wide.device()) + wide;
}

void MetricState::append(const std::string& name, const at::Tensor& rows) {
  lists_[name].push_back((rows.dim() == 0 ? rows.unsqueeze(0) : rows).detach().clone());
}

at::Tensor MetricState::operator[](const std::string& name) const {
  if (const auto sum = sums_.find(name); sum != sums_.end()) return sum->second.cpu();
  const auto list = lists_.find(name);
  if (list == lists_.end())
    throw Error(fmt::format("a metric reads '{}', which its update has not added.", name));
  std::vector<at::Tensor> parts = list->second;
  for (at::Tensor& part : parts) part = part.cpu();
  return at::cat(parts);
}

void MetricState::merge(const MetricState& other) {
  for (const auto& [name, sum] : other.sums_) add(name, sum);
  for (const auto& [name, parts] : other.lists_)
    lists_[name].insert(lists_[name].end(), parts.begin(), parts.end());
}

State MetricState::state_dict() const {
  State state;
  for (const auto& [name, sum] : sums_) state.set_tensor("sum." + name, (*this)[name]);
  for (const auto& [name, parts] : lists_) state.set_tensor("rows." + name, (*this)[name]);
  return state;
}

void MetricState::load_state_dict(const State& state) {
  *this = {};
  const State sums = state.part("sum");
  for (const auto& [name, sum] : sums.tensors()) add(name, sum);
  const State lists = state.part("rows");
  for (const auto& [name, rows] : lists.tensors()) append(name, rows);
}

at::Tensor Metric::operator()(const at::Tensor& preds, const at::Tensor& target) const {
  MetricState state;
  update(state, preds.detach(), target.detach());
  return compute(state);
}

}  // namespace fulmen
