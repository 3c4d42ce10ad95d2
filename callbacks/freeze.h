#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct FreezeOptions {
  std::vector<std::string> names;
  std::vector<std::string> except;

  void describe(Schema& schema);
};

/// Turns `requires_grad` off for the named parameters, and for those of the named modules.
class Freeze : public Callback {
 public:
  using Options = FreezeOptions;
  explicit Freeze(const Options& options);

  void setup(Context& context, Stage stage) override;

 private:
  Options options_;
};

}  // namespace fulmen
