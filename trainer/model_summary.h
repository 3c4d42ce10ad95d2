#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct ModelSummaryOptions {
  int64_t max_depth = 1;

  void describe(Schema& schema);
};

/// Lists the model's parts and their sizes on stderr when a fit starts.
class ModelSummary : public Callback {
 public:
  using Options = ModelSummaryOptions;
  explicit ModelSummary(const Options& options = {});

  Role role() const override { return Role::model_summary; }
  void on_fit_start(Context& context) override;

 private:
  Options options_;
};

}  // namespace fulmen
