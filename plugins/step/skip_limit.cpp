#include <fmt/format.h>
#include <fulmen/plugins/step/skip_limit.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr const char* kNonFiniteAdvice =
    "Look for NaN or infinity in the data and the loss, or lower the learning rate.";
constexpr const char* kLargeGradientsAdvice =
    " If the gradients are just too large for float16, scale the targets down, lower "
    "amp.min_scale, "
    "or use bf16-mixed.";

}  // namespace

void check_skip_limit(const ManagedModel& model, const PluginConnector& precision) {
  const PrecisionSettings& settings = precision.settings();
  const Updates updates = model.updates();
  const auto stuck = std::ranges::find_if(updates, [&](const auto& update) {
    return update->consecutive_skips >= settings.max_consecutive_skips;
  });
  if (stuck == updates.end()) return;
  const StepOutcome& outcome = (*stuck)->outcome;
  std::string advice = kNonFiniteAdvice;
  if (outcome.kind == StepOutcome::Kind::vetoed) {
    advice = "If that is intended, raise amp.max_consecutive_skips.";
  } else if (const std::string weight = model.non_finite_weight(); !weight.empty()) {
    advice = weight;
  } else if (outcome.loss_scale > 1 && (*stuck)->last_loss_was_finite) {
    advice = fmt::format("The loss scale was still {:g}, which may be too high: lower amp.{}.",
                         outcome.loss_scale,
                         settings.scaler.dynamic ? "init_scale or amp.min_scale" : "loss_scale");
  } else if (precision.scaling().is_active() && outcome.loss_scale <= 1) {
    advice = fmt::format("The loss scale is down to {:g}, so scaling is not the cause. {}{}",
                         outcome.loss_scale, advice,
                         (*stuck)->last_loss_was_finite ? kLargeGradientsAdvice : "");
  }
  throw Error(fmt::format("{} steps in a row were skipped: {}. {}", (*stuck)->consecutive_skips,
                          outcome.reason, advice));
}

void check_result(const ManagedModel& model, const PluginConnector& precision, bool is_trial) {
  if (const std::string weight = model.non_finite_weight(); !weight.empty()) throw Error(weight);
  for (const auto& update : model.updates()) {
    const int64_t steps = update->applied_steps + update->skipped_steps;
    const int64_t others = steps - update->failed_steps;
    const bool never_stepped = others == 0 && steps > 0 && !is_trial;
    if (!never_stepped && update->failed_steps - update->search_steps <= others) continue;
    const double scale = precision.scaling().scale();
    std::string more;
    if (update->last_loss_was_finite && scale > 1) {
      more = fmt::format(
          " The loss scale, now {:g}, may also be too high: lower amp.init_scale, or a fixed "
          "amp.loss_scale.",
          scale);
    } else if (update->last_loss_was_finite && precision.is_float16()) {
      more = kLargeGradientsAdvice;
    }
    throw Error(fmt::format("{} of {} steps{} were skipped: {}. {}{}", update->failed_steps, steps,
                            update->index > 0 ? fmt::format(" of optimizer {}", update->index) : "",
                            update->last_failure, kNonFiniteAdvice, more));
  }
}

}  // namespace fulmen::detail
