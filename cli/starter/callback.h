#pragma once

#include <fulmen/fulmen.h>

class SkipLargeSteps : public fulmen::Callback {
 public:
  struct Options {
    double limit = 100;
    void describe(fulmen::Schema& schema) {
      schema.field("limit", limit, "The largest gradient norm to step on").above(0);
    }
  };

  explicit SkipLargeSteps(const Options& options) : options_(options) {}

  // The gradients here are true and finite, in every precision, and not yet clipped.
  void on_before_optimizer_step(fulmen::Context& /*context*/,
                                fulmen::Gradients& gradients) override {
    if (gradients.norm().item<double>() > options_.limit) gradients.skip_step("a large gradient");
  }

 private:
  Options options_;
};
