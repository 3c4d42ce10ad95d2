#pragma once

#include <fulmen/precision/recompute.h>
#include <fulmen/trainer/callback.h>

namespace fulmen {

struct RecomputeOptions {
  std::vector<std::string> modules;

  void describe(Schema& schema);
};

/// Has the backward pass compute the activations of the named modules again, so that they are not
/// kept. A C++ model must call them through `recompute_if_named`.
class Recompute : public Callback {
 public:
  using Options = RecomputeOptions;
  explicit Recompute(const Options& options);

  void setup(Context& context, Stage stage) override;
  void enter_forward(ForwardScope& scope) override;
  void on_before_backward(Context& context, const Loss& loss) override;

 private:
  Options options_;
  detail::RecomputedModules modules_;
  bool is_checked_ = false;
};

}  // namespace fulmen
