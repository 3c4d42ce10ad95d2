#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct PrintPredictionOptions {
  int64_t answers = 3;

  void describe(Schema& schema);
};

/// Shows what a language model writes: its answers to a few prompts after each validation, or else
/// a sample of text when the fit ends.
class PrintPrediction : public Callback {
 public:
  using Options = PrintPredictionOptions;
  explicit PrintPrediction(const Options& options = {});

  void on_fit_start(Context& /*context*/) override { has_answers_.reset(); }
  void on_validation_end(Context& context) override;
  void on_fit_end(Context& context) override;

 private:
  void print_answers(Context& context);

  Options options_;
  /// Whether the model and the data make answers, once that has been tried.
  std::optional<bool> has_answers_;
};

}  // namespace fulmen
