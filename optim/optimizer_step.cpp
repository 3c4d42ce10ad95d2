// How a built-in optimizer takes its parameters through the update kernel.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/optim/update_kernel.h>
#include <fulmen/precision/chunks.h>
#include <fulmen/precision/master_weights.h>

namespace fulmen::detail {
namespace {

bool suits_kernel(const at::Tensor& parameter, const at::Tensor* master) {
  const at::Tensor& gradient = parameter.grad();
  return is_flat(parameter) && is_flat(gradient) && same_layout(parameter, gradient) &&
         (master == nullptr || same_layout(parameter, *master));
}

// Two parameters may be views of the same memory, which two threads must not write.
bool weights_overlap(const std::vector<UpdateJob>& jobs) {
  std::vector<std::pair<void*, void*>> stretches;
  stretches.reserve(jobs.size());
  for (const UpdateJob& job : jobs) {
    for (const FlatValues& values : {job.weights, job.rounded_copy}) {
      if (values.data != nullptr) stretches.emplace_back(values.data, values.from(job.count).data);
    }
  }
  std::ranges::sort(stretches, {}, &std::pair<void*, void*>::first);
  return std::ranges::adjacent_find(stretches, [](const auto& a, const auto& b) {
           return a.second > b.first;
         }) != stretches.end();
}

UpdateJob job_for(const at::Tensor& parameter, const MasterWeights* masters, ParameterState& state,
                  std::array<bool, 3> slots_in_use) {
  UpdateJob job{.count = static_cast<size_t>(parameter.numel()),
                .weights = FlatValues(parameter),
                .gradients = FlatValues(parameter.grad()),
                .step = state.step};
  const bool in_float32 = masters != nullptr && masters->steps_in_float32(parameter);
  if (const at::Tensor* master = in_float32 ? masters->master_of(parameter) : nullptr)
    job.rounded_copy = std::exchange(job.weights, FlatValues(*master));
  const at::ScalarType type = in_float32 ? at::kFloat : parameter.scalar_type();
  for (size_t index = 0; index < slots_in_use.size(); ++index) {
    if (!slots_in_use[index]) continue;
    at::Tensor& slot = state.slots[index];
    if (!slot.defined()) {
      slot = at::zeros_like(parameter, type);
      job.slots_are_new = true;
    } else if (slot.scalar_type() != type || !slot.is_cpu() || !same_layout(slot, parameter)) {
      slot = at::empty_like(parameter, type).copy_(slot);
    }
    job.slots[index] = FlatValues(slot);
  }
  // Autograd must learn of the write, as it would from any operation in place.
  parameter.unsafeGetTensorImpl()->bump_version();
  return job;
}

}  // namespace

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

bool BuiltinOptimizer::can_treat_gradients(const MasterWeights& masters) const {
  for (const auto& group : param_groups_) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined() && !suits_kernel(parameter, masters.master_of(parameter)))
        return false;
    }
  }
  return true;
}

at::Tensor BuiltinOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  update_all(nullptr, {}, /*keeps_gradients=*/true);
  return loss;
}

void BuiltinOptimizer::update_all(const MasterWeights* masters, const GradientTreatment& treatment,
                                  bool keeps_gradients) {
  const c10::AutoGradMode no_grad(false);
  std::vector<UpdateJob> jobs;
  jobs.reserve(states_.size());
  std::vector<const torch::optim::OptimizerOptions*> options;
  std::vector<at::Tensor> replaced;
  Chunks chunks;
  for (const auto& group : param_groups_) {
    const std::array<bool, 3> slots = slots_in_use(group.options());
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      ParameterState& state = states_[parameter.unsafeGetTensorImpl()];
      ++state.step;
      if (masters == nullptr && !suits_kernel(parameter, nullptr)) {
        update(group.options(), as_real(parameter), as_real(parameter.grad()), state);
        continue;
      }
      UpdateJob& job = jobs.emplace_back(job_for(parameter, masters, state, slots));
      job.treatment = treatment;
      if (keeps_gradients && !treatment.is_none()) {
        // True values are often too small for float16.
        if (job.gradients.is_narrow() && masters != nullptr &&
            masters->steps_in_float32(parameter)) {
          replaced.push_back(
              std::exchange(parameter.mutable_grad(), at::empty_like(parameter, at::kFloat)));
        }
        job.treated_gradients = FlatValues(parameter.grad());
      }
      chunks.add(options.size(), job.count);
      options.push_back(&group.options());
    }
  }
  const auto order =
      weights_overlap(jobs) ? Chunks::Order::forward_on_one_thread : Chunks::Order::backward;
  chunks.run(order, [&](const Chunks::Chunk& chunk, size_t /*number*/) {
    update_values(*options[chunk.tensor], jobs[chunk.tensor].part(chunk.start, chunk.count));
  });
}

}  // namespace fulmen::detail
