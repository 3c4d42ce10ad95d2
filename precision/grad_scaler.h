#pragma once

#include <fulmen/core/state.h>

#include <limits>

namespace fulmen::detail {

struct ScalerSettings {
  bool dynamic = true;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  int64_t hysteresis = 1;
  double min_scale = 1;
  double max_scale = std::numeric_limits<float>::max();

  bool operator==(const ScalerSettings&) const = default;
};

/// The loss scale and its rule of change: torch.amp.GradScaler's, with limits and hysteresis.
class GradScaler : public Stateful {
 public:
  explicit GradScaler(const ScalerSettings& settings);

  double scale() const { return scale_; }
  bool is_active() const { return settings_.dynamic || scale_ != 1; }
  const ScalerSettings& settings() const { return settings_; }

  void update(bool overflowed);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  void set_scale(double scale);

  ScalerSettings settings_;
  double scale_;
  int64_t clean_steps_ = 0;
  int64_t overflows_since_growth_ = 0;
};

}  // namespace fulmen::detail
