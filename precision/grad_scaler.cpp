#include <fulmen/precision/grad_scaler.h>

#include <algorithm>

namespace fulmen::detail {

GradScaler::GradScaler(const ScalerSettings& settings)
    : settings_(settings), scale_(static_cast<float>(settings.init_scale)) {}

void GradScaler::update(bool overflowed, double /*grad_norm*/) {
  if (!settings_.dynamic) return;
  if (overflowed) {
    clean_steps_ = 0;
    if (++overflows_since_growth_ >= settings_.hysteresis) {
      set_scale(scale_ * settings_.backoff_factor);
    }
  } else if (++clean_steps_ >= settings_.growth_interval) {
    clean_steps_ = 0;
    overflows_since_growth_ = 0;
    const double grown = scale_ * settings_.growth_factor;
    if (grown <= std::numeric_limits<float>::max()) set_scale(grown);
  }
}

std::optional<double> GradScaler::next_scale(bool overflowed) const {
  GradScaler next = *this;
  next.update(overflowed, 0);
  return next.scale();
}

void GradScaler::set_scale(double scale) {
  // PyTorch keeps its scale in float32.
  scale_ = static_cast<float>(std::clamp(scale, settings_.min_scale, settings_.max_scale));
}

State GradScaler::state_dict() const {
  State state;
  if (!settings_.dynamic) return state;
  state.set_number("scale", scale_);
  state.set_integer("clean_steps", clean_steps_);
  state.set_integer("overflows_since_growth", overflows_since_growth_);
  return state;
}

void GradScaler::load_state_dict(const State& state) {
  if (!settings_.dynamic || state.empty()) return;
  set_scale(state.number("scale"));
  clean_steps_ = state.integer("clean_steps");
  overflows_since_growth_ = state.integer("overflows_since_growth");
}

}  // namespace fulmen::detail
