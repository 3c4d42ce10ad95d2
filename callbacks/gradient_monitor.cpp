#include <ATen/ops/stack.h>
#include <fmt/format.h>
#include <fulmen/callbacks/gradient_monitor.h>
#include <fulmen/callbacks/moments.h>
#include <fulmen/callbacks/needs_logger.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/module.h>

#include <cmath>

namespace fulmen {
namespace {

constexpr double kLargestFloat16 = 65504;
// Half of float16's smallest step: up to here, values round to zero.
constexpr double kFlushedToZero = 0x1p-25;

struct LayerSums {
  double values = 0;
  double norm = 0;
  double largest = 0;
  double zeros = 0;
  double flushed = 0;
};

std::string layer_of(const std::string& parameter) {
  return parameter.substr(0, parameter.rfind('.'));
}

std::map<std::string, LayerSums> sums_by_layer(std::vector<Gradient> gradients, double scale) {
  std::erase_if(gradients, [](const Gradient& gradient) { return gradient.values.numel() == 0; });
  if (gradients.empty()) return {};
  std::vector<at::Tensor> facts;
  for (const Gradient& gradient : gradients) {
    at::Tensor sizes = gradient.values.abs();
    sizes = sizes.to(c10::promoteTypes(sizes.scalar_type(), at::kFloat));
    for (const at::Tensor& fact : {sizes.norm(2, at::kDouble), sizes.max(), sizes.count_nonzero(),
                                   sizes.gt(kFlushedToZero / scale).count_nonzero()})
      facts.push_back(fact.to(at::kDouble));
  }
  // In one piece, so that a GPU is waited for once.
  const at::Tensor all = at::stack(facts).cpu();
  const auto* fact = all.const_data_ptr<double>();
  std::map<std::string, LayerSums> layers;
  for (const Gradient& gradient : gradients) {
    LayerSums& layer = layers[layer_of(gradient.name)];
    const auto count = static_cast<double>(gradient.values.numel());
    layer.values += count;
    layer.norm = std::hypot(layer.norm, fact[0]);
    layer.largest = std::max(layer.largest, fact[1]);
    layer.zeros += count - fact[2];
    layer.flushed += fact[2] - fact[3];
    fact += 4;
  }
  return layers;
}

bool has_non_finite_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) return false;
  return !(gradient.is_sparse() ? gradient._values() : gradient).isfinite().all().item<bool>();
}

}  // namespace

void GradientMonitorOptions::describe(Schema& schema) {
  schema.field("log_every_n_steps", log_every_n_steps, "By default, as often as the trainer logs")
      .min(1);
  schema.field("histograms", histograms, "Also give TensorBoard a histogram of each gradient");
}

GradientMonitor::GradientMonitor(const Options& options)
    : options_(checked(options, "GradientMonitor")) {}

void GradientMonitor::on_fit_start(Context& context) {
  detail::warn_without_logger(context, "GradientMonitor");
}

void GradientMonitor::on_train_start(Context& context) {
  last_overflow_ = -1;
  for (const auto& item : context.module().named_parameters())
    watched_.push_back({item.key(), item.value()});
}

void GradientMonitor::on_train_batch_start(Context& context, const Batch& /*batch*/,
                                           int64_t /*index*/) {
  step_ = context.global_step();
  // Only now, since a frozen parameter takes no hook and may thaw at any time.
  for (Watched& watched : watched_) {
    if (watched.hook || !watched.parameter.requires_grad()) continue;
    watched.hook = watched.parameter.register_hook(
        [this, &watched](const at::Tensor& /*gradient*/) { watched.arrival = ++arrivals_; });
  }
}

void GradientMonitor::on_before_optimizer_step(Context& context, Gradients& gradients) {
  if (!context.is_global_zero() || !detail::is_logged(context, step_, options_.log_every_n_steps))
    return;
  const double scale = context.loss_scale();
  Metrics row;
  for (const auto& [layer, sums] : sums_by_layer(gradients.entries(), scale)) {
    const std::string name = "gradients/" + layer;
    row[name + "/norm"] = sums.norm;
    row[name + "/underflow"] = sums.flushed / sums.values;
    row[name + "/zeros"] = sums.zeros / sums.values;
    if (sums.largest > 0)
      row[name + "/headroom"] = std::log2(kLargestFloat16 / (sums.largest * scale));
  }
  context.log_row(std::move(row), step_);
  if (!options_.histograms) return;
  for (const Gradient& gradient : gradients.entries())
    context.log_histogram("gradients/" + gradient.name, gradient.values);
}

void GradientMonitor::on_after_optimizer_step(Context& context, const StepOutcome& outcome) {
  if (outcome.kind != StepOutcome::Kind::non_finite || !context.is_global_zero() ||
      std::exchange(last_overflow_, step_) == step_)
    return;
  // An infinity spreads to all that the backward pass reaches after it.
  const Watched* first = nullptr;
  for (const Watched& watched : watched_) {
    if ((first == nullptr || watched.arrival < first->arrival) &&
        has_non_finite_gradient(watched.parameter))
      first = &watched;
  }
  if (first == nullptr) return;
  const std::string layer = layer_of(first->name);
  ++overflows_[layer];
  context.log_row({{fmt::format("gradients/{}/overflowed_first", layer), 1}}, step_);
}

void GradientMonitor::teardown(Context& /*context*/, Stage /*stage*/) {
  for (const Watched& watched : std::exchange(watched_, {})) {
    if (watched.hook) watched.parameter.remove_hook(*watched.hook);
  }
  const auto overflows = std::exchange(overflows_, {});
  const auto worst =
      std::ranges::max_element(overflows, {}, [](const auto& entry) { return entry.second; });
  if (worst == overflows.end()) return;
  note(fmt::format("GradientMonitor: overflows began most often in '{}': in {} step(s).",
                   worst->first, worst->second));
}

}  // namespace fulmen
