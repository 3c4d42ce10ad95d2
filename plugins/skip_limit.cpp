#include <fmt/format.h>
#include <fulmen/plugins/skip_limit.h>

#include <algorithm>

namespace fulmen::detail {

void check_skip_limit(const Step& step) {
  const PrecisionSettings& settings = settings_of(step.plugin);
  const Updates updates = step.updates();
  const auto stuck = std::ranges::find_if(updates, [&](const auto& update) {
    return update->consecutive_skips >= settings.max_consecutive_skips;
  });
  if (stuck == updates.end()) return;
  const StepOutcome& outcome = (*stuck)->outcome;
  std::string advice =
      "Look for NaN or infinity in the data and the loss, or lower the learning rate.";
  if (outcome.kind == StepOutcome::Kind::vetoed) {
    advice = "If that is intended, raise amp.max_consecutive_skips.";
  } else if (const std::string weight = step.model.non_finite_weight(); !weight.empty()) {
    advice = weight;
  } else if (outcome.loss_scale > 1) {
    advice = fmt::format("The loss scale was still {:g}, which may be too high: lower amp.{}.",
                         outcome.loss_scale,
                         settings.scaler.dynamic ? "init_scale or amp.min_scale" : "loss_scale");
  } else if (step.scaling().is_active()) {
    advice = fmt::format(
        "The loss scale is down to {:g}, so scaling is not the cause. {} If activations outgrow "
        "float16, use bf16-mixed.",
        outcome.loss_scale, advice);
  }
  throw Error(fmt::format("{} steps in a row were skipped: {}. {}", (*stuck)->consecutive_skips,
                          outcome.reason, advice));
}

}  // namespace fulmen::detail
