#pragma once

#include <fulmen/trainer/hooks/module_runner.h>
#include <torch/nn/module.h>

#include <unordered_map>

namespace fulmen::detail {

/// Which submodules were in eval mode when it was made.
class ModuleModes {
 public:
  explicit ModuleModes(const torch::nn::Module& module) { remember(module); }

  /// Returns whether any had changed.
  bool restore(torch::nn::Module& module) const;

 private:
  void remember(const torch::nn::Module& module);

  std::unordered_map<const torch::nn::Module*, bool> is_training_;
};

/// Eval mode and no gradients while it lives. Each submodule then gets back the mode it had, so
/// that a frozen batch norm stays frozen.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& module);
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode();

 private:
  c10::AutoGradMode no_grad_{false};
  torch::nn::Module& module_;
  ModuleModes modes_;
};

/// The fit's part in a validation.
struct ValidationEvents {
  std::function<void()> before_batch = [] {};
  /// Just ahead of `on_validation_end`.
  std::function<void()> before_end = [] {};
};

/// The loops that do not train: validation, test and prediction.
class EvaluationLoop {
 public:
  EvaluationLoop(Stage stage, ModuleRunner& runner, Dispatcher& hooks, RankSync& sync,
                 MetricLog& log, Backlog& backlog)
      : stage_(stage), runner_(runner), hooks_(hooks), sync_(sync), log_(log), backlog_(backlog) {}

  /// Over the first `batches` of each reader. Its metrics are forgotten afterwards.
  void sanity_check(const Readers& readers, int64_t batches);
  /// A validation, or in that stage a test.
  void evaluate(const Readers& readers, const ValidationEvents& events = {}) {
    if (!readers.empty()) pass(readers, events, -1);
  }
  /// With `keeps`, it returns all ranks' predictions.
  std::vector<Batch> predict(const Readers& readers, bool keeps);
  /// One batch of that, with its hooks. The result is where the module has left it.
  Batch predict_batch(const Batch& batch, int64_t index);

  bool is_sanity_check() const { return is_sanity_check_; }
  /// False once the module has turned out to have no `validation_step`.
  bool has_step() const { return has_step_; }
  /// Of the loader that is being evaluated, if one is. -1 if that is not known.
  std::optional<int64_t> num_batches() const { return num_batches_; }
  size_t loader_index() const { return loader_index_; }

  /// Validation or test batches so far, which number the rows of their per-step metrics.
  int64_t batches_done = 0;

 private:
  /// Over the first `limit` batches of each reader, or with -1 all.
  void pass(const Readers& readers, const ValidationEvents& events, int64_t limit);
  void explain_non_finite(const Metrics& results);
  void evaluate_batch(const BatchItem& item);
  const EvaluationHooks& table() const { return stage_ == Stage::test ? kTest : kValidation; }

  Stage stage_;
  ModuleRunner& runner_;
  Dispatcher& hooks_;
  RankSync& sync_;
  MetricLog& log_;
  Backlog& backlog_;
  bool is_sanity_check_ = false;
  bool has_step_ = true;
  std::optional<int64_t> num_batches_;
  size_t loader_index_ = 0;
  /// The first of each kind in this pass; see `ModuleRunner::suspects_in`.
  std::array<std::string, 2> suspects_;
  std::set<std::string> explained_;
};

}  // namespace fulmen::detail
