#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/core/console.h>
#include <fulmen/core/profiler.h>
#include <fulmen/core/random.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/step/diagnosis.h>
#include <fulmen/plugins/step/update.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/snapshots.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fulmen::detail {
namespace {

// Leaves an optimizer's step from inside its closure.
struct StepAbandoned : std::exception {};

std::vector<std::pair<const void*, int64_t>> versions_of_gradients(
    const std::vector<NamedParameter>& parameters) {
  std::vector<std::pair<const void*, int64_t>> versions;
  for (const auto& [name, tensor] : parameters) {
    if (const at::Tensor& gradient = tensor.grad(); gradient.defined())
      versions.emplace_back(gradient.unsafeGetTensorImpl(), gradient._version());
  }
  return versions;
}

AutocastGuard without_autocast(const std::vector<NamedParameter>& parameters) {
  return {parameters.front().tensor.device().type(), std::nullopt};
}

}  // namespace

Update::Update(const torch::nn::Module& model, const MasterWeights& masters,
               const Sharding& sharding, torch::optim::Optimizer& owner, size_t number)
    : optimizer(&owner),
      builtin(dynamic_cast<BuiltinOptimizer*>(&owner)),
      index(number),
      may_use_closure(!is_first_order(owner)),
      parameters(trained_parameters(model, owner, number)),
      step_guard(owner),
      skippable_(dynamic_cast<SkippableStep*>(&owner)),
      masters_(masters),
      sharding_(sharding) {}

bool Update::can_fuse() const {
  if (builtin == nullptr) return false;
  // A master that holds only this rank's rows fits once its parameter is narrowed to them.
  return builtin->can_scale_in_kernel(masters_) ||
         (!sharding_.empty() && builtin->device_kernels(nullptr));
}

bool Update::can_decide_on_device() const {
  if (skippable_ == nullptr) return false;
  std::vector<at::Tensor> gradients;
  for (const auto& [name, tensor] : parameters) {
    if (tensor.grad().defined()) gradients.push_back(tensor.grad());
  }
  return are_dense_on_one_gpu(gradients);
}

DeviceGradStats Update::check_on_device(double unscale) const {
  const double max_norm = clip_options.by_value ? 0 : clip_options.threshold;
  const bool has_own_kernels =
      builtin != nullptr && builtin->device_kernels(&masters_) == Kernels::cuda;
  return (has_own_kernels ? check_finite_and_norm_cuda : check_finite_and_norm)(
      gradient_values(parameters), unscale, max_norm);
}

void Update::unscale(double factor, double loss_scale, Way way) {
  const Span span("unscale and check");
  phase = Phase::unscaled;
  gradient_guard.reset();
  outcome = {.optimizer_index = index, .loss_scale = loss_scale};
  // Only to name a gradient that is not finite. With thousands of tensors, this pass is costly.
  const auto list_gradients = [this] {
    with_gradient_.clear();
    for (size_t number = 0; number < parameters.size(); ++number) {
      if (parameters[number].tensor.grad().defined()) with_gradient_.push_back(number);
    }
  };
  if (way.on_device) {
    list_gradients();
    device_stats = check_on_device(factor);
    overflowed = device_stats->non_finite;
    findings_ = Readback(device_stats->findings);
    spoiled_by_hook_ = {};
    pending_.unscale = factor;
    if (!way.for_hook) return;
    device_stats->clip.reset();
    show_masters();
    apply_pending();
    return;
  }
  // bfloat16 gradients that stay so are rounded by the unscale, which must not depend on who looks.
  const bool rounds = factor != 1 && masters_.settings().weights == at::kBFloat16;
  // A kernel would reach only this rank's shards, and a later hook may read the others.
  const bool is_fused = !way.for_hook && !rounds && sharding_.empty() && can_fuse();
  if (is_fused) {
    pending_.unscale = factor;
  } else if (way.for_hook || sharding_.empty()) {
    show_masters();
  }
  const std::vector<double> norms = is_fused
                                        ? measure_as_scaled(gradient_values(parameters), factor)
                                        : scale_and_measure(gradient_values(parameters), factor);
  outcome.grad_norm = combined_norm(norms);
  const auto bad = std::ranges::find_if_not(norms, [](double norm) { return std::isfinite(norm); });
  if (bad == norms.end()) return;
  list_gradients();
  note_non_finite(bad - norms.begin());
}

void Update::note_non_finite(size_t gradient) {
  outcome.kind = StepOutcome::Kind::non_finite;
  outcome.reason = fmt::format("the gradient of '{}' is not finite",
                               parameters[with_gradient_.at(gradient)].name);
}

void Update::show_masters() {
  if (view_) return;
  std::vector<at::Tensor> with_shared_masters;
  for (const auto& [name, tensor] : parameters) {
    masters_.widen_gradient(tensor);
    if (sharding_.contains(tensor) && masters_.master_of(tensor) != nullptr)
      with_shared_masters.push_back(tensor);
  }
  view_.emplace(masters_, tensors_of(parameters));
  if (!with_shared_masters.empty()) sharding_.all_gather(with_shared_masters, with_shared_masters);
  for (const auto& [name, tensor] : parameters) {
    // A sparse gradient was summed in float32 even where its parameter is stepped in bfloat16.
    at::Tensor& gradient = tensor.mutable_grad();
    if (gradient.defined() && gradient.is_sparse())
      gradient = gradient.coalesce().to(tensor.scalar_type());
  }
}

void Update::show_gradients(const std::function<void(Gradients&)>& hook) {
  const AutocastGuard no_autocast = without_autocast(parameters);
  was_shown_ = true;
  Gradients gradients(parameters, index, device_stats ? overflowed : at::Tensor());
  const auto before = versions_of_gradients(parameters);
  hook(gradients);
  was_altered_ = was_altered_ || versions_of_gradients(parameters) != before;
  if (gradients.veto_) veto(*gradients.veto_);
  if (!device_stats || !outcome.applied() || gradient_values(parameters).empty()) return;
  device_stats = check_on_device(/*unscale=*/1);
  spoiled_by_hook_ = Readback(device_stats->non_finite);
  device_stats->non_finite = device_stats->non_finite.maximum(overflowed);
}

void Update::veto(std::string reason) {
  outcome.kind = StepOutcome::Kind::vetoed;
  outcome.reason = std::move(reason);
}

void Update::clip(bool at_once) {
  if ((clip_options.threshold > 0 || was_altered_) && outcome.applied()) plan_clip();
  const bool kernel_clips = (sharding_.empty() && !view_ && !device_stats) || can_fuse();
  // After a skipped step, hooks may read the true gradients.
  if (at_once || !outcome.applied() || !kernel_clips) apply_pending();
}

void Update::plan_clip() {
  const Span span("clip");
  const auto [threshold, by_value] = clip_options;
  const bool by_norm = threshold > 0 && !by_value;
  const bool measures = std::exchange(was_altered_, false) || (was_shown_ && by_norm);
  const double norm = measures && !device_stats
                          ? combined_norm(scale_and_measure(gradient_values(parameters), 1))
                          : outcome.grad_norm;
  if (!std::isfinite(norm)) {
    veto(kSpoiledByHook);
  } else if (by_norm && !device_stats) {
    pending_.clip = clip_factor(norm, threshold);
  } else if (by_value && threshold > 0) {
    pending_.limit = threshold;
  }
}

void Update::apply_pending() {
  if (sharding_.empty()) show_masters();
  if (!has_pending()) return;
  const PendingScale pending = std::exchange(pending_, {});
  const at::Tensor clip = device_stats ? std::exchange(device_stats->clip, {}) : at::Tensor();
  const c10::AutoGradMode no_grad(false);
  const std::vector<at::Tensor> gradients = gradient_values(parameters);
  for (const double factor : {pending.unscale, pending.clip}) scale_all(gradients, factor);
  if (clip.defined() && outcome.applied()) scale_all(gradients, clip);
  if (pending.limit == PendingScale::kNoLimit) return;
  for (const at::Tensor& gradient : gradients) gradient.clamp_(-pending.limit, pending.limit);
}

void Update::step(const Closure& closure, bool keeps_gradients) {
  const Span span("optimizer step");
  std::optional<OwnShards> own;
  const auto end = c10::make_scope_exit([this] { close(); });
  if (!outcome.applied()) return;
  const auto may_step = step_guard.disarmed();
  const AutocastGuard no_autocast = without_autocast(parameters);
  if (!sharding_.empty()) {
    view_.reset();
    own.emplace(sharding_, parameters);
    if (!can_fuse()) view_.emplace(masters_, own->parameters());
  }
  // A GPU's kernels scale gradients in place, but the whole gradient is scaled below.
  for (const at::Tensor& shard :
       own&& has_pending() ? own->parameters() : std::vector<at::Tensor>()) {
    if (shard.grad().defined() && !shard.is_cpu()) shard.mutable_grad() = shard.grad().clone();
  }
  if (view_ && !has_pending()) {
    step_optimizer(closure);
  } else {
    builtin->update_all(&masters_, pending_, device_stats ? &*device_stats : nullptr,
                        keeps_gradients && !own);
  }
  if (masters_.settings().stochastic_rounding && view_ && outcome.applied())
    view_->round_stochastically(mix(applied_steps, index));
  if (!own || !keeps_gradients) return;
  view_.reset();
  own.reset();
  apply_pending();
}

void Update::step_optimizer(const Closure& closure) {
  if (device_stats) {
    skippable_->step_unless(device_stats->non_finite);
    return;
  }
  if (!may_use_closure) {
    optimizer->step();
    return;
  }
  const WeightCopy start(tensors_of(parameters));
  const double first_norm = outcome.grad_norm;
  bool is_first = true;
  try {
    optimizer->step([&] {
      // The window's own passes are the first evaluation, unless the optimizer has moved already.
      if (!std::exchange(is_first, false) || start.differs()) {
        close();
        closure.evaluate();
        step_guard.set_armed(false);
        if (!outcome.applied()) throw StepAbandoned();
        outcome.grad_norm = first_norm;
      }
      return at::scalar_tensor(closure.loss(), at::kDouble);
    });
  } catch (const StepAbandoned&) {
    start.restore();
    // Its history holds half a step by now.
    optimizer->state().clear();
  }
}

void Update::read_device_stats() {
  device_stats.reset();
  const std::span<const double> found = findings_.values();
  outcome.grad_norm = found[0];
  const bool has_stepped = outcome.applied();
  if (!std::isfinite(outcome.grad_norm)) {
    note_non_finite(static_cast<size_t>(found[1]));
  } else if (!spoiled_by_hook_.is_empty() && spoiled_by_hook_.wait().item<float>() != 0) {
    veto(kSpoiledByHook);
  }
  if (has_stepped && !outcome.applied()) skippable_->uncount_update();
}

void Update::drop_gradients() {
  for (const NamedParameter& parameter : parameters) parameter.tensor.mutable_grad().reset();
  close();
}

void Update::close() {
  phase = Phase::empty;
  gradient_guard.reset();
  view_.reset();
  pending_ = {};
  was_shown_ = was_altered_ = false;
}

void Update::record(int64_t global_step, const Cause& cause) {
  if (outcome.applied()) {
    ++applied_steps;
    consecutive_skips = 0;
    return;
  }
  ++consecutive_skips;
  last_loss_was_finite = !cause.is_in_loss;
  const std::string because = cause.text.empty() ? "" : ": " + cause.text;
  const std::string symptom = std::exchange(outcome.reason, outcome.reason + because);
  // Ever more rarely: a dynamic scale overflows now and then by design.
  constexpr size_t kMostCausesTold = 8;
  const bool is_news = !cause.text.empty() && causes_told_.size() < kMostCausesTold &&
                       causes_told_.insert(cause.text).second;
  if (!std::has_single_bit(static_cast<uint64_t>(++skipped_steps)) && !is_news) return;
  const bool was_scaled = outcome.kind == StepOutcome::Kind::non_finite && outcome.loss_scale != 1;
  warn(fmt::format("step {}{} was skipped ({} so far): {}{}{}.", global_step,
                   index > 0 ? fmt::format(" of optimizer {}", index) : "", skipped_steps, symptom,
                   was_scaled ? fmt::format(" at the loss scale {:g}", outcome.loss_scale) : "",
                   because));
}

void Update::record_failure(const StepOutcome& skipped, bool scale_has_fallen) {
  if (skipped.kind != StepOutcome::Kind::non_finite && skipped.reason != kSpoiledByHook) return;
  ++failed_steps;
  if (applied_steps == 0 && scale_has_fallen) ++search_steps;
  last_failure = skipped.reason;
}

State Update::state_dict() const {
  State state;
  state.set_integer("applied_steps", applied_steps);
  state.set_integer("skipped_steps", skipped_steps);
  state.set_integer("consecutive_skips", consecutive_skips);
  if (failed_steps > 0) {
    state.set_integer("failed_steps", failed_steps);
    state.set_integer("search_steps", search_steps);
  }
  state.set_integer("holds_gradients", phase == Phase::scaled ? 1 : 0);
  return state;
}

void Update::load_state_dict(const State& state) {
  applied_steps = state.integer("applied_steps");
  skipped_steps = state.integer("skipped_steps");
  consecutive_skips = state.integer("consecutive_skips");
  failed_steps = state.contains("failed_steps") ? state.integer("failed_steps") : 0;
  search_steps = failed_steps > 0 ? state.integer("search_steps") : 0;
  drop_gradients();
  if (state.integer("holds_gradients") != 0) phase = Phase::scaled;
}

}  // namespace fulmen::detail
