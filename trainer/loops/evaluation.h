#pragma once

#include <fulmen/trainer/hooks/hook_table.h>
#include <fulmen/trainer/readers/batch_reader.h>
#include <torch/nn/module.h>

#include <unordered_map>

namespace fulmen::detail {

class Run;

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

using Readers = std::vector<std::unique_ptr<BatchReader>>;
/// One for each loader, or none if they have no batch between them.
Readers make_readers(Run& run, const std::vector<DataLoader>& loaders,
                     const ReaderOptions& options);

/// The loops that do not train: validation, test and prediction.
class EvaluationLoop {
 public:
  /// The fit's part in a validation.
  struct Events {
    std::function<void()> before_batch = [] {};
    /// Just ahead of `on_validation_end`.
    std::function<void()> before_end = [] {};
  };

  explicit EvaluationLoop(Run& run) : run_(run) {}

  // Inside a fit.
  void sanity_check(const Readers& readers);
  void validate(const Readers& readers, const Events& events) { pass(readers, events, -1); }

  /// The body of Trainer::validate and Trainer::test.
  void evaluate();
  /// The body of Trainer::predict.
  std::vector<Batch> predict();

  bool is_sanity_check() const { return is_sanity_check_; }
  /// False once the module has turned out to have no `validation_step`.
  bool has_step() const { return has_step_; }
  /// Of the loader that is being evaluated, if one is. -1 if that is not known.
  std::optional<int64_t> num_batches() const { return num_batches_; }
  size_t loader_index() const { return loader_index_; }

  /// Validation or test batches so far, which number the rows of their per-step metrics.
  int64_t batches_done = 0;

 private:
  Readers prepare(const std::vector<DataLoader>& loaders, const std::string& split,
                  const BatchCount& limit);
  /// Over the first `limit` batches of each reader, or with -1 all.
  void pass(const Readers& readers, const Events& events, int64_t limit);
  void evaluate_batch(const BatchItem& item);
  const EvaluationHooks& hooks() const;

  Run& run_;
  bool is_sanity_check_ = false;
  bool has_step_ = true;
  std::optional<int64_t> num_batches_;
  size_t loader_index_ = 0;
};

}  // namespace fulmen::detail
