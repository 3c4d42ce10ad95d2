#include <fmt/format.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/rank_state.h>
#include <fulmen/trainer/checkpoint/relocation.h>
#include <fulmen/trainer/checkpoint/state_collector.h>
#include <fulmen/trainer/checkpoint/trained_with.h>
#include <fulmen/trainer/weights.h>

namespace fulmen::detail {

State precise_weights(const torch::nn::Module& module, const StrategyConnector& strategy,
                      bool from_all_ranks) {
  State weights = weights_of(module);
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : weights.tensors()) tensors.push_back(tensor);
  tensors = strategy.precise(tensors, from_all_ranks);
  auto tensor = tensors.begin();
  for (const auto& entry : weights.tensors()) weights.set_tensor(entry.first, *tensor++);
  return weights;
}

State StateCollector::weights(bool from_all_ranks, bool for_resuming) const {
  // The hook that asks for a checkpoint may have stepped just before.
  guard_.refuse_stray_step();
  const State own =
      frozen_.left_out_of(precise_weights(users_.module(), strategy_, from_all_ranks));
  const bool leaves_out = needs_base(own);
  State state;
  state.set_part("model", own);
  for (const State& offered : users_.weights_to_save()) {
    for (const auto& [name, text] : offered.texts()) state.set_text("model." + name, text);
    for (const auto& [name, tensor] : offered.tensors()) {
      // The average of a weight that has not changed is that weight.
      if (leaves_out && !own.contains(name)) continue;
      const at::Tensor& trained = own.tensor(name);
      state.set_tensor("model." + name, tensor);
      if (for_resuming) state.set_tensor(fmt::format("{}.{}", kTrainedPart, name), trained);
    }
  }
  if (!origin_.config.empty()) state.set_text("config", origin_.config);
  precision_.save_float32_layers(state);
  save_fixed_options(state, users_.module(), "model");
  save_fixed_options(state, users_.data(), "data");
  return state;
}

State StateCollector::for_evaluation() const {
  State state = weights(/*from_all_ranks=*/true, /*for_resuming=*/false);
  state.set_part("module", users_.state_of(users_.module()));
  state.set_part("data", users_.state_of(users_.data()));
  return state;
}

State StateCollector::everything() const {
  State state = weights(/*from_all_ranks=*/true, /*for_resuming=*/true);
  if (fit_ != nullptr) state.merge(fit_->state_dict());
  users_.save(state);
  if (group_.is_job() && fit_ != nullptr) {
    std::vector<State> shares;
    for (const std::string& message :
         group_.gather("the ranks' state", MessageWriter().state(share_of_rank(state)).bytes()))
      shares.push_back(MessageReader(message).state());
    add_ranks(state, shares);
  }
  for (const auto& [name, value] : origin_.settings) state.set_text("settings." + name, value);
  state.set_text(kRootKey, std::filesystem::absolute(origin_.root));
  return state;
}

State StateCollector::share_of_rank(const State& all) const {
  State own;
  for (const char* part : {"callbacks", "data", "flags", "loader.train.stream", "module",
                           "precision", "random", "replay"})
    own.set_part(part, all.part(part));
  for (const std::string& saver : users_.savers()) own.erase_part(saver);
  for (const auto& buffer : users_.module().named_buffers()) {
    for (const char* part : {"model", kTrainedPart}) {
      if (const std::string name = fmt::format("{}.{}", part, buffer.key()); all.contains(name))
        own.set_tensor(name, all.tensor(name));
    }
  }
  return own;
}

bool StateCollector::is_a_savers(const std::string& name) const {
  return name.starts_with("callbacks.") &&
         std::ranges::any_of(users_.savers(), [&](const std::string& start) {
           return name.starts_with(start + ".");
         });
}

}  // namespace fulmen::detail
