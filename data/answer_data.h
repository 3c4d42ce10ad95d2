#pragma once

#include <fulmen/data/batch.h>

namespace fulmen::detail {

/// A data module of prompts that are to be answered. Each of its batches for prediction has one
/// prompt as "input_ids", and its `render` takes the "answer" that a model has generated.
class AnswerData {
 public:
  struct Example {
    /// As a batch for prediction.
    Batch prompt;
    std::string question;
    std::string answer;
  };

  virtual ~AnswerData() = default;

  /// Called before any loader is made. "input_ids" then hold the prompt alone, and "labels" the
  /// answer alone. Throws InputError if the data has no such form.
  virtual void serve_encoder_decoder() = 0;
  /// The tokens that end an answer, one after the other. Empty if only the model knows.
  virtual std::vector<int64_t> answer_end() const = 0;
  /// The first samples of the validation data, or else of the training data.
  virtual std::vector<Example> examples(int64_t count) = 0;
};

}  // namespace fulmen::detail
