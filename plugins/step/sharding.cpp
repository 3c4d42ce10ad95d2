#include <ATen/ops/empty.h>
#include <fulmen/core/profiler.h>
#include <fulmen/distributed/message.h>
#include <fulmen/plugins/step/sharding.h>

namespace fulmen::detail {
namespace {

Rows rows_of(const Shard& shard) { return {shard.begin, shard.end}; }

// The state with its large tensors replaced by their type and shape, which is enough to send them.
std::string outline_of(const State& state) {
  State small = state;
  MessageWriter tensors;
  for (const auto& [name, tensor] : state.tensors()) {
    if (tensor.dim() == 0) continue;
    small.erase(name);
    tensors.text(name).number(tensor.scalar_type()).number(tensor.dim());
    for (const int64_t size : tensor.sizes()) tensors.number(size);
  }
  return MessageWriter().state(small).bytes() + tensors.bytes();
}

}  // namespace

void Sharding::add(const at::Tensor& parameter, std::vector<Shard> shards) {
  shards_[parameter.unsafeGetTensorImpl()] = std::move(shards);
}

const std::vector<Shard>* Sharding::shards_of(const at::Tensor& parameter) const {
  const auto found = shards_.find(parameter.unsafeGetTensorImpl());
  return found != shards_.end() ? &found->second : nullptr;
}

Rows Sharding::own_rows(const at::Tensor& parameter) const {
  const std::vector<Shard>* shards = shards_of(parameter);
  if (shards == nullptr) return Rows::all_of(parameter);
  const auto own = std::ranges::find(*shards, group_.rank(), &Shard::rank);
  return own != shards->end() ? rows_of(*own) : Rows();
}

void Sharding::all_gather(const std::vector<at::Tensor>& parameters,
                          const std::vector<at::Tensor>& values) const {
  const Span span("gathering weights");
  std::vector<std::vector<at::Tensor>> by_rank(group_.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!contains(parameters[index])) continue;
    for (const Shard& shard : *shards_of(parameters[index]))
      by_rank[shard.rank].push_back(rows_of(shard).of(values[index].detach()));
  }
  // Unlike Gloo's all-gather, broadcasts copy nothing. All ranks' are under way at once.
  std::vector<Work<void>> works;
  works.reserve(by_rank.size());
  for (int64_t rank = 0; rank < group_.size(); ++rank)
    works.push_back(group_.broadcast(by_rank[rank], rank));
  for (const Work<void>& work : works) work.wait();
}

State Sharding::gather(const at::Tensor& parameter, const State& own) const {
  const std::vector<Shard>* shards = shards_of(parameter);
  if (shards == nullptr) return own;
  const std::vector<std::string> outlines =
      group_.exchange("an optimizer's state", outline_of(own));
  const int64_t first = shards->front().rank;
  const bool is_split = shards->size() > 1;
  MessageReader outline(outlines[first]);
  State whole = outline.state();
  while (!outline.at_end()) {
    const std::string name = outline.text();
    const auto type = outline.number<at::ScalarType>();
    std::vector<int64_t> sizes(outline.number<int64_t>());
    for (int64_t& size : sizes) size = outline.number<int64_t>();
    if (is_split) sizes.front() = parameter.size(0);
    const at::Tensor tensor = !is_split && group_.rank() == first
                                  ? own.tensor(name).to(parameter.device())
                                  : at::empty(sizes, parameter.options().dtype(type));
    for (const Shard& shard : *shards) {
      const at::Tensor part = is_split ? rows_of(shard).of(tensor) : tensor;
      if (is_split && shard.rank == group_.rank()) part.copy_(own.tensor(name));
      group_.broadcast({part}, shard.rank).wait();
    }
    // The others let go of it at once, so a checkpoint costs them one tensor's memory.
    if (group_.rank() == 0) whole.set_tensor(name, tensor);
  }
  return whole;
}

State Sharding::scatter(const at::Tensor& parameter, const State& whole) const {
  const std::vector<Shard>* shards = shards_of(parameter);
  if (shards == nullptr) return whole;
  const Rows rows = own_rows(parameter);
  if (rows.empty()) return {};
  State own = whole;
  for (const auto& [name, tensor] : whole.tensors()) {
    if (shards->size() > 1 && tensor.dim() > 0) own.set_tensor(name, rows.of(tensor));
  }
  return own;
}

OwnShards::OwnShards(const Sharding& sharding, const std::vector<NamedParameter>& parameters) {
  for (const auto& [name, parameter] : parameters) {
    const Rows rows = sharding.own_rows(parameter);
    if (!rows.empty()) parameters_.push_back(parameter);
    if (rows == Rows::all_of(parameter) && parameter.is_cpu()) continue;
    const Whole& whole = wholes_.emplace_back(
        Whole{parameter, parameter.variable_data(), std::exchange(parameter.mutable_grad(), {})});
    if (rows.empty()) continue;
    parameter.set_data(rows.of(whole.data));
    if (whole.gradient.defined()) parameter.mutable_grad() = rows.of(whole.gradient);
  }
}

OwnShards::~OwnShards() {
  for (const auto& [parameter, data, gradient] : wholes_) {
    parameter.set_data(data);
    parameter.mutable_grad() = gradient;
  }
}

}  // namespace fulmen::detail
