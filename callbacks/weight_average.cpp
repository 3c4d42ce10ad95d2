#include <ATen/ops/_foreach_lerp.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/callbacks/weight_average.h>
#include <fulmen/trainer/module.h>

namespace fulmen::detail {
namespace {

bool is_integer(const at::Tensor& tensor) {
  return !tensor.is_floating_point() && !tensor.is_complex();
}

at::ScalarType type_of_average(const at::Tensor& tensor) {
  return is_integer(tensor) ? tensor.scalar_type()
                            : c10::promoteTypes(tensor.scalar_type(), at::kFloat);
}

}  // namespace

void describe_average_device(Schema& schema, std::optional<std::string>& device) {
  schema.field("device", device, "Where the average is kept: on the CPU, or with the module")
      .one_of({"cpu", "cuda"})
      .alias("cuda:0", "cuda")
      // What LightningCLI prints for a default of torch.device("cpu").
      .alias("Unable to serialize instance cpu", "cpu");
}

std::function<void()> WeightAverage::prepare_to_add(const Context& context, double share,
                                                    bool averages_buffers, bool on_cpu) {
  const Module& module = context.module();
  const State present = context.weights();
  const auto buffers = module.named_buffers();
  State values = present;
  std::map<std::string, Readback> downloads;
  for (const auto& [name, tensor] : present.tensors()) {
    if (tensor.is_cpu()) continue;
    if (on_cpu) {
      downloads.emplace(name, Readback(tensor.to_dense()));
    } else if (buffers.contains(name)) {
      // The next forward pass may change it.
      values.set_tensor(name, tensor.clone());
    }
  }
  return [=, this, &module]() mutable {
    for (const auto& [name, download] : downloads) values.set_tensor(name, download.wait());
    move_towards(values, share, module, averages_buffers);
    ++count_;
    frozen_.clear();
    for (const auto& item : module.named_parameters()) {
      if (present.contains(item.key()) && !item->requires_grad())
        frozen_[item.key()] = {item.value(), present.tensor(item.key())};
    }
  };
}

void WeightAverage::move_towards(const State& present, double share, const Module& module,
                                 bool averages_buffers) {
  const auto buffers = module.named_buffers();
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> targets;
  for (const auto& [name, tensor] : present.tensors()) {
    const at::TensorOptions form = at::device(tensor.device()).dtype(type_of_average(tensor));
    const bool is_new = !weights_.contains(name) || weights_.tensor(name).sizes() != tensor.sizes();
    if (is_new || is_integer(tensor) || tensor.layout() != at::kStrided ||
        (!averages_buffers && buffers.contains(name))) {
      weights_.set_tensor(name, tensor.to(form, /*non_blocking=*/false, /*copy=*/true));
      continue;
    }
    // An average that was loaded from a checkpoint is still on the CPU.
    const at::Tensor average = weights_.tensor(name).to(form);
    const at::Tensor target = tensor.to(form);
    if (buffers.contains(name)) {
      // A mask's infinities would become NaN.
      weights_.set_tensor(name, average.lerp(target, share).where(average.isfinite(), target));
      continue;
    }
    weights_.set_tensor(name, average);
    averages.push_back(average);
    targets.push_back(target);
  }
  if (!averages.empty()) at::_foreach_lerp_(averages, targets, share);
}

void WeightAverage::complete(const Context& context) {
  if (count_ == 0) return;
  const State present = context.weights();
  for (const auto& item : context.module().named_parameters()) {
    if (weights_.contains(item.key()) || !present.contains(item.key())) continue;
    const at::Tensor& value = present.tensor(item.key());
    weights_.set_tensor(item.key(), value.to(at::device(c10::kCPU).dtype(type_of_average(value)),
                                             /*non_blocking=*/false, /*copy=*/true));
    frozen_[item.key()] = {item.value(), value};
  }
}

State WeightAverage::state_dict() const {
  State changed = weights_;
  for (const auto& [name, frozen] : frozen_) {
    const at::Tensor& average = weights_.tensor(name);
    // Compare values, not bits, since averaging turns -0 into 0.
    if (!frozen.parameter.requires_grad() && average.layout() == at::kStrided &&
        average.equal(frozen.value.to(average.options())))
      changed.erase(name);
  }
  State state;
  state.set_part("average", changed);
  state.set_integer("n_averaged", count_);
  return state;
}

void WeightAverage::load_state_dict(const State& state) {
  weights_ = {};
  frozen_.clear();
  const State saved = state.part("average");
  for (const auto& [name, tensor] : saved.tensors()) weights_.set_tensor(name, tensor.clone());
  count_ = state.integer("n_averaged");
}

}  // namespace fulmen::detail
