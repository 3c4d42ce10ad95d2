// The fulmen program, with a callback that logs awkward names and histograms.
#include <fulmen/fulmen.h>

namespace {

struct Histograms : fulmen::Callback {
  void on_before_optimizer_step(fulmen::Context& context, fulmen::Gradients& gradients) override {
    context.log_histogram("gradient", gradients.entries().front().values);
    context.log_histogram("ramp", at::cat({at::arange(128.0), at::full({3}, HUGE_VAL)}));
    context.log_histogram("flat", at::ones({5}, at::kHalf));
    context.log_histogram("nothing", at::full({2}, NAN));
    context.log("größe \xFF", 2);
  }
};

}  // namespace

int main(int argc, char** argv) {
  return fulmen::App().add<Histograms>("Histograms").run(argc, argv);
}
