// What a Stepper does to keep several ranks as one.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/distributed/message.h>
#include <fulmen/plugins/stepper.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <bit>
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

// A Reduction leaves float32 sums, which a tensor that is stepped in 16 bits cannot take.
void narrow_sums(const std::vector<NamedParameter>& parameters, const MasterWeights& masters) {
  for (const auto& [name, tensor] : parameters) {
    at::Tensor& gradient = tensor.mutable_grad();
    if (gradient.defined() && !masters.steps_in_float32(tensor))
      gradient = gradient.to(tensor.scalar_type());
  }
}

}  // namespace

void Stepper::equalize_ranks() {
  if (!setting_.group->is_job()) return;
  std::vector<at::Tensor> tensors = tensors_of(parameters_);
  for (const at::Tensor& buffer : buffers_of(*model_)) tensors.push_back(buffer);
  const Float32View with_masters(masters_, tensors);
  require_same_forms(*setting_.group, tensors);
  setting_.group->broadcast(tensors);
}

void Stepper::broadcast_buffers() {
  if (!setting_.group->is_job() || !setting_.strategy.broadcast_buffers) return;
  const std::vector<at::Tensor> buffers = buffers_of(*model_);
  if (buffers.empty()) return;
  require_same_forms(*setting_.group, buffers);
  setting_.group->broadcast(buffers);
}

void Stepper::begin_reduction(const std::vector<NamedParameter>& parameters) {
  // Under manual optimization, each backward pass has had its share already.
  const bool manual = mode_ == Mode::manual;
  reduction_.emplace(
      *setting_.group, setting_.strategy, in_order_of_backward(parameters, *model_),
      manual ? WindowTotals{.weight = 1} : window_.totals(),
      [this, manual](const WindowTotals& all) { return manual ? 1 : window_.join(all); });
}

void Stepper::reduce(const std::vector<NamedParameter>& parameters) {
  if (!setting_.group->is_job()) return;
  if (!reduction_) begin_reduction(parameters);
  reduction_->finish();
  reduction_.reset();
  narrow_sums(parameters, masters_);
}

void Stepper::agree_on_stage_five(OptimizerSlot& slot) {
  Group& group = *setting_.group;
  if (!group.is_job()) return;
  const double norm = combined_norm(scale_and_measure(gradient_values(slot.parameters), 1));
  MessageWriter own;
  own.number(!slot.outcome.applied()).text(slot.outcome.reason).number(norm);
  const std::vector<std::string> all = group.exchange("on_before_optimizer_step", own.bytes());
  bool differ = false;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    MessageReader reader(all[rank]);
    const auto vetoes = reader.number<bool>();
    const std::string reason = reader.text();
    differ = differ || std::bit_cast<uint64_t>(norm) != reader.number<uint64_t>();
    if (!vetoes) continue;
    slot.outcome.kind = StepOutcome::Kind::vetoed;
    slot.outcome.reason = rank == 0 ? reason : fmt::format("{} (on rank {})", reason, rank);
    return;
  }
  if (!differ) return;
  // A hook has treated the ranks' gradients differently, as by adding noise. Their mean keeps the
  // weights equal.
  Reduction mean(group, {}, tensors_of(slot.parameters), {.weight = 1},
                 [](const WindowTotals& totals) { return 1 / totals.weight; });
  mean.finish();
  narrow_sums(slot.parameters, masters_);
}

}  // namespace fulmen::detail
