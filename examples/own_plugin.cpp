// A precision plugin with a loss-scale rule of its own:
//   own_plugin fit --config examples/own_plugin.yaml
#include <fulmen/cli/app.h>
#include <fulmen/plugins/native_amp.h>

#include <algorithm>
#include <cmath>

namespace {

// Aims the scaled gradients' norm at 2^12, rather than waiting for them to overflow.
class NormScaler : public fulmen::LossScaler {
 public:
  double scale() const override { return std::exp2(std::round(log_scale_)); }

  void update(bool overflowed, double grad_norm) override {
    const double ideal = 12 - std::log2(std::max(grad_norm, 1e-3));
    log_scale_ = std::max(overflowed ? log_scale_ - 1 : std::lerp(log_scale_, ideal, 0.1), 0.0);
  }

  // With these two, a resumed run goes on with the same scale.
  fulmen::State state_dict() const override {
    fulmen::State state;
    state.set_number("log_scale", log_scale_);
    return state;
  }
  void load_state_dict(const fulmen::State& state) override {
    log_scale_ = state.number("log_scale");
  }

 private:
  double log_scale_ = 0;
};

// Autocast, the unscale, the clip and the skip after an overflow are all NativeAmp's.
class NormAmp : public fulmen::NativeAmp {
 public:
  using NativeAmp::NativeAmp;

  std::unique_ptr<fulmen::LossScaler> make_loss_scaler() const override {
    return std::make_unique<NormScaler>();
  }
};

}  // namespace

int main(int argc, char** argv) {
  return fulmen::App().add<NormAmp>("NormAmp", "Scales by the gradient's norm").run(argc, argv);
}
