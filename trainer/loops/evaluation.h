#pragma once

#include <fulmen/trainer/run.h>

namespace fulmen::detail {

/// Eval mode and no gradients while it lives. Each submodule then gets back the mode it had, so
/// that a frozen batch norm stays frozen.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& module);
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode();

 private:
  void remember(torch::nn::Module& module);

  c10::AutoGradMode no_grad_{false};
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

/// The fit's part in a validation pass.
struct PassEvents {
  std::function<void()> before_batch = [] {};
  /// Just ahead of `on_validation_end`.
  std::function<void()> before_end = [] {};
};

/// One validation pass inside a fit, over the first `batches`. Returns false if the module turns
/// out to have no validation_step.
bool validate_in_fit(Run& run, DataLoader& loader, int64_t batches, const PassEvents& events);

struct EvaluationSource {
  DataLoader loader;
  int64_t batches;
};

/// Gets a run that does not train ready: its data, its weights and its folder.
EvaluationSource prepare_evaluation(Run& run, std::optional<DataLoader> loader,
                                    const std::string& split, const BatchCount& limit);

/// The body of Trainer::validate and Trainer::test.
void evaluate(Run& run);
/// The body of Trainer::predict.
std::vector<Batch> predict(Run& run);

}  // namespace fulmen::detail
