// The part of a Run through which hooks change what is trained, and how.
#include <fmt/format.h>
#include <fulmen/formats/tensor_encoding.h>
#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/run.h>
#include <fulmen/trainer/weights.h>

#include <cmath>

namespace fulmen::detail {
namespace {

bool is_spoiled(const at::Tensor& now, const at::Tensor& before) {
  return now.is_floating_point() && now.layout() == at::kStrided && now.sizes() == before.sizes() &&
         now.isfinite().lt(before.isfinite()).any().item<bool>();
}

}  // namespace

State Run::weights() const {
  State precise;
  const State own = weights_of(module_);
  for (const auto& [name, tensor] : own.tensors())
    precise.set_tensor(name, stepper().masters().precise(tensor).detach());
  return precise;
}

void Run::set_weights(const State& weights) {
  const State own = weights_of(module_);
  for (const auto& [name, tensor] : weights.tensors()) {
    if (!own.contains(name) || own.tensor(name).sizes() != tensor.sizes()) {
      throw Error(fmt::format(
          "set_weights: the module has no '{}' of that shape. Use the names of weights().", name));
    }
  }
  for (const auto& [name, tensor] : weights.tensors()) {
    const at::Tensor& target = own.tensor(name);
    const at::Tensor* master = stepper().masters().master_of(target);
    if (master != nullptr) copy_into(*master, tensor);
    copy_into(target, tensor);
  }
}

void Run::require_setup(std::string_view call) const {
  if (attached_) throw Error(fmt::format("{} works only in the setup hook. Call it there.", call));
}

void Run::schedule_accumulation(const std::map<int64_t, int64_t>& batches_from_epoch) {
  require_setup("schedule_accumulation");
  for (const auto& [epoch, batches] : batches_from_epoch) {
    if (epoch >= 0 && batches >= 1) continue;
    throw Error(
        fmt::format("schedule_accumulation: epoch {} has {} batches in a window. Count epochs from "
                    "0, and give each window at least 1.",
                    epoch, batches));
  }
  if (options().accumulate_grad_batches != 1 || !status_.accumulation.empty()) {
    throw OptionError("trainer.accumulate_grad_batches",
                      "is set twice, once by a callback's schedule. Keep one of the two.");
  }
  status_.accumulation = batches_from_epoch;
}

void Run::add_group(const std::string& name, std::vector<at::Tensor> parameters) {
  require_setup("add_group");
  status_.named_groups.push_back({name, std::move(parameters)});
}

void Run::hold_learning_rate(size_t optimizer, size_t group, std::optional<double> rate) {
  if (const size_t groups = group_settings(optimizer).size(); group >= groups) {
    throw Error(fmt::format("hold_learning_rate: there is no group {}: optimizer {} has {}.", group,
                            optimizer, groups));
  }
  if (rate && (!std::isfinite(*rate) || *rate < 0))
    throw Error(fmt::format("hold_learning_rate: give a rate of 0 or more, not {}.", *rate));
  const auto holder = std::ranges::find_if(listeners_, [this](const Hooks* listener) {
    return culprit_.owner != nullptr && typeid(*listener) == *culprit_.owner;
  });
  status_.optimization->hold_rate(optimizer, group, rate,
                                  holder != listeners_.end() ? (*holder)->state_key() : "");
}

bool Run::has_listener(const std::string& name) const {
  return std::ranges::any_of(listeners_,
                             [&](const Hooks* listener) { return listener->state_key() == name; });
}

bool Run::forward_training_data() {
  if (status_.plan == nullptr)
    throw Error("forward_training_data works only in a fit, from on_fit_start to on_fit_end.");
  if (dynamic_cast<ManualModule*>(&module_) != nullptr) return false;
  status_.drops_logs = true;
  const auto log_again = c10::make_scope_exit([this] { status_.drops_logs = false; });
  DataLoader loader = status_.plan->train;
  loader.seek(status_.epoch, 0, status_.plan->train_batches);
  for (int64_t index = 0; const std::optional<Batch> batch = next_batch(loader); ++index) {
    if (LoaderAccess::own_samples_in(loader, index) == 0) continue;
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    for (const at::Tensor& buffer : buffers_of(module_)) {
      if (buffer.defined()) buffers.emplace_back(buffer, buffer.clone());
    }
    watch(module_, "training_step", [&] {
      const ForwardScope scope = forward_scope();
      module_.training_step(*batch, index);
    });
    if (!std::ranges::any_of(buffers,
                             [](const auto& pair) { return is_spoiled(pair.first, pair.second); }))
      continue;
    // Integers too, unlike a BufferSnapshot: a batch norm weighs each batch by its count.
    for (const auto& [buffer, before] : buffers) copy_into(buffer, before);
  }
  return true;
}

}  // namespace fulmen::detail
