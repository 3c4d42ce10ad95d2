#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/core/console.h>
#include <fulmen/distributed/ddp_strategy.h>
#include <fulmen/distributed/message.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/step/strategy_connector.h>
#include <fulmen/precision/kernels.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <unordered_set>

namespace fulmen::detail {
namespace {

// Backward mostly takes a model from its end, and a loss's own parameters before that.
std::vector<at::Tensor> in_order_of_backward(const std::vector<NamedParameter>& parameters,
                                             const torch::nn::Module& model) {
  std::unordered_set<const void*> wanted;
  for (const NamedParameter& parameter : parameters)
    wanted.insert(parameter.tensor.unsafeGetTensorImpl());
  std::vector<at::Tensor> ordered;
  for (const std::vector<at::Tensor>& tensors : {model.parameters(), tensors_of(parameters)}) {
    for (const at::Tensor& tensor : tensors) {
      if (wanted.erase(tensor.unsafeGetTensorImpl()) > 0) ordered.push_back(tensor);
    }
  }
  std::ranges::reverse(ordered);
  return ordered;
}

// Tensors that do not match would be sent as garbage, or abort the process.
void require_same_forms(Group& group, const std::vector<at::Tensor>& tensors) {
  std::string forms;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined())
      forms += fmt::format("{}{};", c10::toString(tensor.scalar_type()), tensor.sizes().vec());
  }
  const std::string own = std::to_string(std::hash<std::string>()(forms));
  const std::vector<std::string> all = group.exchange("the model's tensors", own);
  const auto other = std::ranges::find_if(all, [&](const auto& hash) { return hash != all[0]; });
  if (other == all.end()) return;
  throw Error(
      fmt::format("the model of rank {} has other tensors, shapes or types than that of "
                  "rank 0. Build the same model on every rank.",
                  other - all.begin()));
}

// Without waiting for the GPU. A norm that is not finite skips the step in any case.
at::Tensor differs_among_ranks(Group& group, const at::Tensor& norm) {
  const at::Tensor all = group.all_gather(norm.nan_to_num(-1, -1)).wait();
  return all.ne(all[0]).any();
}

double gradient_norm(const std::vector<NamedParameter>& parameters) {
  return combined_norm(scale_and_measure(gradient_values(parameters), 1));
}

}  // namespace

void StrategyConnector::refuse(std::string_view function, const std::string& problem) const {
  const Strategy& strategy = *strategy_;
  throw Error(fmt::format("{}::{} {}", class_name(typeid(strategy)), function, problem));
}

void StrategyConnector::require_same(std::string_view function, std::string_view what,
                                     const std::string& own) const {
  const std::vector<std::string> all = group_.exchange(function, own);
  const auto other = std::ranges::find_if(all, [&](const auto& each) { return each != all[0]; });
  if (other == all.end()) return;
  refuse(function, fmt::format("has left rank {} with other {} than rank 0. They must be the same "
                               "on every rank.",
                               other - all.begin(), what));
}

void StrategyConnector::setup() {
  if (!group_.is_job()) return;
  std::vector<at::Tensor> tensors = tensors_of(model_.parameters());
  for (const at::Tensor& buffer : buffers_of(model_.module())) tensors.push_back(buffer);
  const Float32View with_masters(model_.masters(), tensors);
  require_same_forms(group_, tensors);
  run_noting_hooks("setup", [&] { strategy_->setup(group_, tensors); });
}

void StrategyConnector::sync_buffers() {
  if (!group_.is_job()) return;
  bool syncs = false;
  guard_.run(*strategy_, "syncs_buffers", [&] { syncs = strategy_->syncs_buffers(); });
  if (!syncs) return;
  const std::vector<at::Tensor> buffers = buffers_of(model_.module());
  if (buffers.empty()) return;
  require_same_forms(group_, buffers);
  group_.broadcast(buffers, 0).wait();
}

void StrategyConnector::shard() {
  if (!group_.is_job()) return;
  const Updates updates = model_.updates();
  // Memory that is stepped twice, through two views or by two optimizers, stays with every rank.
  std::unordered_map<const void*, int> users;
  for (const auto& update : updates) {
    for (const auto& [name, tensor] : update->parameters) ++users[storage_of(tensor)];
  }
  for (const auto& update : updates) {
    std::vector<NamedParameter> offered = update->parameters;
    std::erase_if(offered, [&](const NamedParameter& parameter) {
      const at::Tensor& tensor = parameter.tensor;
      return tensor.layout() != at::kStrided || tensor.numel() == 0 ||
             users[storage_of(tensor)] > 1;
    });
    // Only fulmen's own optimizers are known to step each value by itself.
    std::vector<bool> may_split;
    may_split.reserve(offered.size());
    for (const auto& [name, tensor] : offered)
      may_split.push_back(update->builtin != nullptr && !update->builtin->has_8_bit_state() &&
                          tensor.is_contiguous());
    std::vector<std::vector<Shard>> shards;
    guard_.run(*strategy_, "shard",
               [&] { shards = strategy_->shard(group_, tensors_of(offered), may_split); });
    if (!shards.empty() && update->may_use_closure) {
      const torch::optim::Optimizer& optimizer = *update->optimizer;
      warn(
          fmt::format("every rank keeps the whole state of {}. Only an optimizer that derives from "
                      "PerParameterState can share it out.",
                      class_name(typeid(optimizer))));
      shards.clear();
    }
    if (!shards.empty() && shards.size() != offered.size()) {
      refuse("shard", fmt::format("returned {} lists for {} parameters. Return one for each.",
                                  shards.size(), offered.size()));
    }
    MessageWriter plan;
    for (size_t index = 0; index < shards.size(); ++index) {
      check_shards(offered[index], shards[index], may_split[index]);
      for (const Shard& shard : shards[index]) plan.number(shard.rank).number(shard.end);
      const at::Tensor& tensor = offered[index].tensor;
      sharding_.add(tensor, std::move(shards[index]));
      const Rows own = sharding_.own_rows(tensor);
      model_.masters().keep_rows(tensor, own);
      // Adagrad makes its state at once.
      if (own.empty()) update->optimizer->state().erase(tensor.unsafeGetTensorImpl());
    }
    require_same("shard", "shards", plan.bytes());
  }
}

void StrategyConnector::check_shards(const NamedParameter& parameter,
                                     const std::vector<Shard>& shards, bool may_split) const {
  const int64_t rows = Rows::all_of(parameter.tensor).end;
  std::set<int64_t> ranks;
  int64_t end = 0;
  const bool are_in_order = std::ranges::all_of(shards, [&](const Shard& shard) {
    return std::exchange(end, shard.end) == shard.begin && shard.begin < shard.end &&
           shard.rank >= 0 && shard.rank < group_.size() && ranks.insert(shard.rank).second;
  });
  if (are_in_order && end == rows && (may_split || shards.size() == 1)) return;
  refuse("shard",
         fmt::format("does not give each of the {} rows of '{}' to one rank. Cover them in "
                     "order, with {}.",
                     rows, parameter.name,
                     may_split ? "one shard at most for a rank" : "a single shard"));
}

std::vector<at::Tensor> StrategyConnector::precise(const std::vector<at::Tensor>& tensors,
                                                   bool from_all_ranks) const {
  std::vector<at::Tensor> all;
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> masters;
  for (const at::Tensor& tensor : tensors) {
    all.push_back(model_.masters().precise(tensor).detach());
    if (!sharding_.contains(tensor) || model_.masters().master_of(tensor) == nullptr) continue;
    parameters.push_back(tensor);
    masters.push_back(all.back());
  }
  if (!from_all_ranks || masters_are_whole_ || masters.empty()) return all;
  group_.exchange("weights()");
  sharding_.all_gather(parameters, masters);
  return all;
}

void StrategyConnector::unshard() {
  if (sharding_.empty()) return;
  const std::vector<at::Tensor> tensors = tensors_of(model_.parameters());
  const std::vector<at::Tensor> values = precise(tensors, /*from_all_ranks=*/true);
  for (size_t index = 0; index < tensors.size(); ++index)
    model_.masters().keep_whole(tensors[index], values[index]);
  masters_are_whole_ = true;
}

void StrategyConnector::teardown() {
  if (group_.is_job()) strategy_->teardown();
  sharding_.clear();
  weight_.reset();
  sum_check_.reset();
}

void StrategyConnector::run_noting_hooks(std::string_view function,
                                         const std::function<void()>& code) {
  // DDPStrategy's hooks are gone after each pass, and leave the gradients as they are.
  if (dynamic_cast<const DDPStrategy*>(strategy_.get()) != nullptr) {
    guard_.run(*strategy_, function, code);
    return;
  }
  const auto count = [this] {
    return std::ranges::count_if(model_.parameters(), [](const NamedParameter& parameter) {
      return torch::autograd::impl::post_acc_grad_hooks(parameter.tensor) != nullptr;
    });
  };
  const auto before = count();
  guard_.run(*strategy_, function, code);
  has_hooks_ = has_hooks_ || count() > before;
}

void StrategyConnector::start_sum_check(const std::vector<NamedParameter>& parameters) {
  const Strategy& strategy = *strategy_;
  if (typeid(strategy) != typeid(DDPStrategy) && typeid(strategy) != typeid(ZeroStrategy))
    sum_check_.emplace(tensors_of(parameters));
}

void StrategyConnector::weigh(Accumulator* accumulator) {
  weight_.emplace(group_, accumulator != nullptr ? accumulator->totals() : LossTotals(),
                  [accumulator](const LossTotals& all) {
                    return accumulator != nullptr ? accumulator->join(all) : 1;
                  });
}

bool StrategyConnector::agree_on_estimate(Accumulator& accumulator, double weight, double share) {
  MessageWriter own;
  own.number(weight).number(accumulator.estimate_for(weight, share));
  bool has_weight = false;
  double highest = 0;
  for (const std::string& message : group_.exchange("the start of backward", own.bytes())) {
    MessageReader reader(message);
    has_weight = reader.number<double>() > 0 || has_weight;
    highest = std::max(highest, reader.number<double>());
  }
  if (!has_weight) return false;
  model_.gradients_to_float32();
  accumulator.raise_estimate(highest, model_.parameters());
  return true;
}

void StrategyConnector::overlap(Accumulator& accumulator, bool is_scaled,
                                const std::function<void()>& backward) {
  if (!group_.is_job()) {
    backward();
    return;
  }
  weigh(&accumulator);
  run_noting_hooks("pre_backward", [&] {
    strategy_->pre_backward(group_, in_order_of_backward(model_.parameters(), model_.module()),
                            *weight_);
  });
  backward();
  if (is_scaled) start_sum_check(model_.parameters());
  guard_.run(*strategy_, "post_backward", [&] { strategy_->post_backward(); });
}

void StrategyConnector::reduce_gradients(const std::vector<NamedParameter>& parameters,
                                         Accumulator* accumulator, bool is_scaled) {
  if (!group_.is_job()) return;
  if (!weight_) weigh(accumulator);
  if (is_scaled && !sum_check_) start_sum_check(parameters);
  sum(parameters, in_order_of_backward(parameters, model_.module()));
  // Ever more rarely, since it takes a pass over the gradients.
  if (!std::has_single_bit(++reductions_)) return;
  if (const auto gradients = gradient_values(parameters); are_dense_on_one_gpu(gradients)) {
    const Strategy& strategy = *strategy_;
    guard_.device_checks().fail_if(
        differs_among_ranks(group_, norms_on_device(gradients).norm()), [type = &typeid(strategy)] {
          return class_name(*type) +
                 "::reduce_gradients has left a rank with other gradients than rank "
                 "0. They must be the same on every rank.";
        });
    return;
  }
  const double norm = gradient_norm(parameters);
  require_same("reduce_gradients", "gradients", std::isfinite(norm) ? fmt::to_string(norm) : "");
}

void StrategyConnector::sum(const std::vector<NamedParameter>& parameters,
                            const std::vector<at::Tensor>& in_order) {
  guard_.run(*strategy_, "reduce_gradients",
             [&] { strategy_->reduce_gradients(group_, in_order, *weight_); });
  // The accumulator needs the ranks' totals, even if the strategy has had no use for them.
  const double factor = weight_->factor();
  weight_.reset();
  for (const auto& [name, tensor] : parameters) {
    at::Tensor& gradient = tensor.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.sizes() != tensor.sizes() || gradient.device() != tensor.device()) {
      refuse(
          "reduce_gradients",
          fmt::format("has given '{}' a gradient of another shape or device than its own.", name));
    }
    // The sum is in float32, which a tensor that is stepped in 16 bits cannot take.
    gradient =
        gradient.to(model_.masters().steps_in_float32(tensor) ? at::kFloat : tensor.scalar_type());
  }
  const std::optional<SumCheck> check = std::exchange(sum_check_, std::nullopt);
  if (!check) return;
  const Strategy& strategy = *strategy_;
  guard_.device_checks().fail_if(
      check->differs(group_, factor, /*abstains=*/has_hooks_), [type = &typeid(strategy)] {
        return class_name(*type) +
               "::reduce_gradients has left something other than the ranks' weighted sum, while "
               "the "
               "gradients were multiplied by the loss scale. Clip or change gradients in "
               "on_before_optimizer_step, where they are true.";
      });
}

void StrategyConnector::after_hook(Update& update) {
  if (!group_.is_job()) return;
  const double norm = update.device_stats ? 0 : gradient_norm(update.parameters);
  if (!std::isfinite(norm) && update.outcome.applied()) update.veto(kSpoiledByHook);
  MessageWriter own;
  own.number(!update.outcome.applied()).text(update.outcome.reason).number(norm);
  const std::vector<std::string> all = group_.exchange("on_before_optimizer_step", own.bytes());
  bool differ = false;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    MessageReader reader(all[rank]);
    const auto vetoes = reader.number<bool>();
    const std::string reason = reader.text();
    differ = std::bit_cast<uint64_t>(norm) != reader.number<uint64_t>() || differ;
    if (!vetoes) continue;
    update.veto(rank == 0 ? reason : fmt::format("{} (on rank {})", reason, rank));
    return;
  }
  if (update.device_stats) {
    guard_.device_checks().fail_if(
        differs_among_ranks(group_, update.device_stats->findings[0]), [] {
          return "a hook has changed each rank's gradients in another way, which only the host can "
                 "even out. Have its class return false from runs_ahead.";
        });
  }
  if (!differ) return;
  // A hook has treated the ranks' gradients differently, as by adding noise. Their mean keeps the
  // weights equal.
  weight_.emplace(group_, LossTotals{.weight = 1},
                  [](const LossTotals& totals) { return 1 / totals.weight; });
  sum(update.parameters, tensors_of(update.parameters));
}

void StrategyConnector::after_step(Updates updates) {
  if (sharding_.empty()) return;
  std::vector<at::Tensor> stepped;
  for (const auto& update : updates) {
    for (const auto& [name, tensor] : update->parameters) {
      if (update->outcome.applied() && tensor.grad().defined()) stepped.push_back(tensor);
    }
  }
  sharding_.all_gather(stepped, stepped);
}

}  // namespace fulmen::detail
