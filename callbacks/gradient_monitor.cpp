#include <ATen/ops/stack.h>
#include <fmt/format.h>
#include <fulmen/callbacks/gradient_monitor.h>
#include <fulmen/callbacks/moments.h>
#include <fulmen/callbacks/needs_logger.h>
#include <fulmen/core/console.h>
#include <fulmen/precision/kernels.h>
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

// The total norm, then five numbers for each gradient: its size, its norm, its largest value, and
// how many values are not zero before and after a cast to float16.
at::Tensor facts_of(const std::vector<Gradient>& gradients, const at::Tensor& norm, double scale) {
  std::vector<at::Tensor> facts = {
      norm.to(gradients.front().values.device(), /*non_blocking=*/true)};
  for (const Gradient& gradient : gradients) {
    at::Tensor sizes = gradient.values.abs();
    sizes = sizes.to(c10::promoteTypes(sizes.scalar_type(), at::kFloat));
    for (const at::Tensor& fact :
         {sizes.new_full({}, sizes.numel(), at::kDouble), sizes.norm(2, at::kDouble), sizes.max(),
          sizes.count_nonzero(), sizes.gt(kFlushedToZero / scale).count_nonzero()})
      facts.push_back(fact.to(at::kDouble));
  }
  return at::stack(facts);
}

Metrics row_of(const std::vector<std::string>& parameters, const double* fact, double scale) {
  std::map<std::string, LayerSums> layers;
  for (const std::string& parameter : parameters) {
    LayerSums& layer = layers[layer_of(parameter)];
    layer.values += fact[0];
    layer.norm = std::hypot(layer.norm, fact[1]);
    layer.largest = std::max(layer.largest, fact[2]);
    layer.zeros += fact[0] - fact[3];
    layer.flushed += fact[3] - fact[4];
    fact += 5;
  }
  Metrics row;
  for (const auto& [layer, sums] : layers) {
    const std::string name = "gradients/" + layer;
    row[name + "/norm"] = sums.norm;
    row[name + "/underflow"] = sums.flushed / sums.values;
    row[name + "/zeros"] = sums.zeros / sums.values;
    if (sums.largest > 0)
      row[name + "/headroom"] = std::log2(kLargestFloat16 / (sums.largest * scale));
  }
  return row;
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
  // Checked at each batch: a frozen parameter cannot take a hook, and may be unfrozen at any time.
  for (Watched& watched : watched_) {
    if (watched.hook || !watched.parameter.requires_grad()) continue;
    watched.hook = watched.parameter.register_hook(
        [this, &watched](const at::Tensor& /*gradient*/) { watched.arrival = ++arrivals_; });
  }
}

GradientMonitor::Suspects GradientMonitor::present_suspects() const {
  Suspects suspects{step_};
  for (const Watched& watched : watched_) {
    if (watched.parameter.grad().defined()) suspects.parameters.push_back(&watched);
  }
  std::ranges::stable_sort(suspects.parameters, {}, &Watched::arrival);
  std::vector<at::Tensor> gradients;
  for (const Watched* watched : suspects.parameters) {
    const at::Tensor& whole = watched->parameter.grad();
    const at::Tensor values = whole.is_sparse() ? whole._values() : whole;
    gradients.push_back(values.is_complex() ? values.abs() : values);
  }
  if (!gradients.empty()) suspects.norms = detail::Readback(detail::norms_on_device(gradients));
  return suspects;
}

void GradientMonitor::on_before_optimizer_step(Context& context, Gradients& gradients) {
  if (!context.is_global_zero()) return;
  if (!context.device().is_cpu()) unjudged_[gradients.optimizer_index()] = present_suspects();
  if (!detail::is_logged(context, step_, options_.log_every_n_steps)) return;
  std::vector<Gradient> entries = gradients.entries();
  std::erase_if(entries, [](const Gradient& gradient) { return gradient.values.numel() == 0; });
  if (entries.empty()) return;
  // The outcomes of all earlier steps are known here, so reading the scale needs no wait.
  double scale = 1;
  context.without_sync([&] { scale = context.loss_scale(); });
  std::vector<std::string> names;
  names.reserve(entries.size());
  for (const Gradient& gradient : entries) names.push_back(gradient.name);
  context.read_later(facts_of(entries, gradients.norm(), scale),
                     [&context, names, scale, step = step_](const at::Tensor& facts) {
                       const double* norm = facts.const_data_ptr<double>();
                       if (!std::isnan(*norm))
                         context.log_row(row_of(names, norm + 1, scale), step);
                     });
  if (!options_.histograms) return;
  for (const Gradient& gradient : entries)
    context.log_histogram("gradients/" + gradient.name, gradient.values);
}

void GradientMonitor::on_after_optimizer_step(Context& context, const StepOutcome& outcome) {
  const auto unjudged = unjudged_.extract(outcome.optimizer_index);
  if (outcome.kind != StepOutcome::Kind::non_finite || !context.is_global_zero()) return;
  const auto [step, parameters, norms] = unjudged ? unjudged.mapped() : present_suspects();
  if (std::exchange(last_overflow_, step) == step) return;
  // An infinity spreads to all that the backward pass reaches after it.
  const std::span<const double> all = norms.values();
  const auto first = std::ranges::find_if_not(all, [](double norm) { return std::isfinite(norm); });
  if (first == all.end()) return;
  const std::string layer = layer_of(parameters[first - all.begin()]->name);
  ++overflows_[layer];
  context.log_row({{fmt::format("gradients/{}/overflowed_first", layer), 1}}, step);
}

void GradientMonitor::teardown(Context& /*context*/, Stage /*stage*/) {
  for (const Watched& watched : std::exchange(watched_, {})) {
    if (watched.hook) watched.parameter.remove_hook(*watched.hook);
  }
  unjudged_.clear();
  const auto overflows = std::exchange(overflows_, {});
  const auto worst =
      std::ranges::max_element(overflows, {}, [](const auto& entry) { return entry.second; });
  if (worst == overflows.end()) return;
  note(fmt::format("GradientMonitor: overflows began most often in '{}': in {} step(s).",
                   worst->first, worst->second));
}

}  // namespace fulmen
