#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <fulmen/callbacks/adaptive_clipping.h>
#include <fulmen/core/console.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/trainer/module.h>

#include <algorithm>
#include <cmath>

namespace fulmen {
namespace {

// The 2-norm of each unit, shaped to broadcast against the tensor.
at::Tensor unit_norms(const at::Tensor& tensor) {
  std::vector<int64_t> within;
  for (int64_t dim = tensor.dim() > 1 ? 1 : 0; dim < tensor.dim(); ++dim) within.push_back(dim);
  return at::linalg_vector_norm(tensor.detach().abs().to(at::kDouble), 2, within, /*keepdim=*/true);
}

}  // namespace

void UnitwiseClipOptions::describe(Schema& schema) {
  schema
      .field("clipping", clipping, "The largest ratio of a unit's gradient norm to its weight norm")
      .above(0);
  schema.field("eps", eps, "The least that a weight norm counts as, so that zeros can move").min(0);
  schema.field("exclude", exclude,
               "Parameters to leave alone, such as fc.*; the paper leaves the last layer");
}

UnitwiseClip::UnitwiseClip(const Options& options) : options_(checked(options, "UnitwiseClip")) {}

void UnitwiseClip::setup(Context& context, Stage stage) {
  if (stage != Stage::fit) return;
  detail::NamePatterns excluded(options_.exclude);
  for (const auto& parameter : context.module().named_parameters())
    excluded.matches(parameter.key());
  excluded.refuse_unmatched("UnitwiseClip's exclude", "no parameter");
}

void UnitwiseClip::on_before_optimizer_step(Context& /*context*/, Gradients& gradients) {
  detail::NamePatterns excluded(options_.exclude);
  for (const Gradient& gradient : gradients.entries()) {
    if (gradient.values.numel() == 0 || excluded.matches(gradient.name)) continue;
    const at::Tensor& whole = gradient.parameter.grad();
    const at::Tensor limits =
        unit_norms(gradient.parameter).clamp_min(options_.eps).mul(options_.clipping);
    const at::Tensor norms = unit_norms(whole.to_dense());
    at::Tensor factors = limits.div(norms).masked_fill(norms.le(limits), 1);
    if (whole.is_sparse() && whole.dim() > 1) {
      // Each stored value takes the factor of its row.
      std::vector<int64_t> shape(gradient.values.dim(), 1);
      shape.front() = -1;
      factors = factors.index_select(0, whole._indices()[0]).view(shape);
    }
    gradient.values.mul_(factors);
  }
}

void detail::LearnedClip::setup(Context& /*context*/, Stage stage) {
  if (stage == Stage::fit) memories_.clear();
}

void detail::LearnedClip::on_before_optimizer_step(Context& context, Gradients& gradients) {
  if (gradients.step_is_skipped()) return;
  std::vector<double>& memory = memories_[gradients.optimizer_index()];
  const at::Tensor norm = gradients.norm();
  const at::Tensor limit = threshold(memory, norm);
  const at::Tensor clips = limit.lt(norm);
  if (!clips.is_cpu() || clips.item<bool>())
    gradients.clip_by_norm(limit.masked_fill(clips.logical_not(), HUGE_VAL));
  context.read_later(at::stack({norm, limit}), [this, &memory](const at::Tensor& both) {
    const double* values = both.const_data_ptr<double>();
    if (std::isfinite(values[0])) remember(memory, values[0], values[1]);
  });
}

State detail::LearnedClip::state_dict() const {
  State state;
  for (const auto& [optimizer, memory] : memories_) {
    if (!memory.empty())
      state.set_tensor(std::to_string(optimizer), at::tensor(memory, at::kDouble));
  }
  return state;
}

void detail::LearnedClip::load_state_dict(const State& state) {
  for (const auto& [optimizer, memory] : state.tensors()) {
    const auto* first = memory.const_data_ptr<double>();
    memories_[std::stoul(optimizer)].assign(first, first + memory.numel());
  }
}

void AutoClipOptions::describe(Schema& schema) {
  schema.field("percentile", percentile, "Of the norms so far; 100 never clips").min(0).max(100);
}

AutoClip::AutoClip(const Options& options) : options_(checked(options, "AutoClip")) {}

// The memory is every norm so far, sorted.
void AutoClip::remember(std::vector<double>& memory, double norm, double /*threshold*/) const {
  memory.insert(std::ranges::upper_bound(memory, norm), norm);
}

at::Tensor AutoClip::threshold(const std::vector<double>& memory, const at::Tensor& norm) const {
  // The value at this index if `norm` were inserted into the sorted norms.
  const auto sorted_at = [&](size_t place) {
    return norm.clamp(place > 0 ? memory[place - 1] : 0,
                      place < memory.size() ? memory[place] : HUGE_VAL);
  };
  // Between two norms it interpolates, as NumPy's percentile does.
  const double rank = options_.percentile / 100 * static_cast<double>(memory.size());
  const auto below = static_cast<size_t>(rank);
  return sorted_at(below).lerp(sorted_at(std::min(below + 1, memory.size())),
                               rank - std::floor(rank));
}

void ZClipOptions::describe(Schema& schema) {
  schema.field("alpha", alpha, "Decay rate of the norm's moving mean and variance").min(0).below(1);
  schema.field("z_thresh", z_thresh, "A z-score above this is a spike").above(0);
  schema.field("eps", eps, "Added to the standard deviation").above(0);
  schema.field("warmup_steps", warmup_steps, "Unclipped steps that give the first statistics")
      .min(2);
}

ZClip::ZClip(const Options& options) : options_(checked(options, "ZClip")) {}

void ZClip::on_fit_start(Context& context) {
  detail::warn_if_unused(
      context.planned_steps() && context.planned_steps() <= options_.warmup_steps, "ZClip",
      "on a run that ends within its warmup_steps");
}

// The memory is the count, the mean and the variance.
void ZClip::remember(std::vector<double>& memory, double norm, double threshold) const {
  memory.resize(3);
  const double count = ++memory[0];
  double& mean = memory[1];
  double& variance = memory[2];
  if (count <= static_cast<double>(options_.warmup_steps)) {
    // Welford's update of the plain mean and variance.
    const double old_mean = std::exchange(mean, mean + (norm - mean) / count);
    variance += ((norm - old_mean) * (norm - mean) - variance) / count;
    return;
  }
  // The clipped norm goes in, so that a spike does not hide the next one.
  mean = std::lerp(threshold, mean, options_.alpha);
  variance = std::lerp((threshold - mean) * (threshold - mean), variance, options_.alpha);
}

at::Tensor ZClip::threshold(const std::vector<double>& memory, const at::Tensor& norm) const {
  if (memory.empty() || memory[0] < static_cast<double>(options_.warmup_steps)) return norm;
  const double mean = memory[1];
  const double deviation = std::sqrt(memory[2]);
  const at::Tensor z = norm.sub(mean).div(deviation + options_.eps);
  const at::Tensor limit =
      z.reciprocal().mul(options_.z_thresh * options_.z_thresh * deviation).add(mean);
  return limit.where(z.gt(options_.z_thresh), norm);
}

}  // namespace fulmen
