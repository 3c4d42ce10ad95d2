// A callback of your own, chosen and configured in YAML like the built-in ones:
//   own_callback fit --config examples/own_callback.yaml
#include <fulmen/cli/app.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/callback.h>

namespace {

// Vetoes a step whose gradient is far larger than the recent ones.
class SkipSpikes : public fulmen::Callback {
 public:
  struct Options {
    double factor = 4;
    void describe(fulmen::Schema& schema) {
      schema.field("factor", factor, "A spike is this many times the usual norm").above(1);
    }
  };

  explicit SkipSpikes(const Options& options) : factor_(options.factor) {}

  void on_before_optimizer_step(fulmen::Context& context, fulmen::Gradients& gradients) override {
    const auto norm = gradients.norm().item<double>();
    if (usual_norm_ == 0) usual_norm_ = norm;
    if (norm > factor_ * usual_norm_) gradients.skip_step("its gradient is a spike");
    usual_norm_ = 0.9 * usual_norm_ + 0.1 * norm;
    context.log("usual_norm", usual_norm_);
  }

  void on_train_end(fulmen::Context& context) override {
    fulmen::print("SkipSpikes: " + std::to_string(context.skipped_steps()) + " steps skipped");
  }

  // With these two, a resumed run goes on exactly where this one stopped.
  fulmen::State state_dict() const override {
    fulmen::State state;
    state.set_number("usual_norm", usual_norm_);
    return state;
  }
  void load_state_dict(const fulmen::State& state) override {
    usual_norm_ = state.number("usual_norm");
  }

 private:
  double factor_;
  double usual_norm_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  return fulmen::App().add<SkipSpikes>("SkipSpikes", "Skips outsized steps").run(argc, argv);
}
