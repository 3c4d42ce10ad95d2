#pragma once

#include <fulmen/precision/loss_scaler.h>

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

  bool scales() const { return dynamic || init_scale != 1; }
  bool operator==(const ScalerSettings&) const = default;
};

/// The loss scale and its rule of change: torch.amp.GradScaler's, with limits and hysteresis.
class GradScaler final : public LossScaler {
 public:
  explicit GradScaler(const ScalerSettings& settings);

  double scale() const override { return scale_; }
  void update(bool overflowed, double grad_norm) override;
  std::optional<double> next_scale(bool overflowed) const override;

  std::string state_key() const override { return "scaler"; }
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
