#pragma once

#include <fulmen/cli/app.h>
#include <fulmen/data/samples.h>

#include <limits>

namespace fulmen {

/// What a model says of one sample: a row of the table that `fulmen predict` writes.
struct Prediction {
  /// A classifier's likeliest class. Empty if its scores are NaN.
  std::string label;
  std::map<std::string, float> probabilities;
  /// A regression's number, in the units of the target.
  double value = std::numeric_limits<double>::quiet_NaN();
  /// What a language model has written.
  std::string text;
  /// The sample's row of each tensor that `predict_step` has returned.
  Batch outputs;
  /// The columns whose category no training row had. The model has got zeros for them.
  std::vector<std::string> unseen;
};

/// A trained model with its preprocessing, for samples in memory.
///
///     const Predictor model("runs/version_0/checkpoints/last.safetensors");
///     const Prediction answer = model.predict_row({{"island", "Dream"}, {"mass", 3500}});
///
/// Any number of threads may call it at once. Those that do get a module each, with the same
/// parameters, so your module need not be thread-safe. Bad input throws InputError, and does no
/// harm.
class Predictor {
 public:
  /// A checkpoint's file, "last", "best", or a `snapshot()` of a fit that is under way. The words
  /// look under `trainer.default_root_dir`: by default the working directory, and in `update` the
  /// root of the present weights' run.
  using Source = std::variant<std::filesystem::path, State>;

  /// Builds what the checkpoint's config names. `app` has your own classes.
  explicit Predictor(const Source& source, const App& app = {}, const Overrides& overrides = {});
  /// For a module that no config names. `make` may be called on any thread, and more than once.
  Predictor(const Source& source, std::function<std::unique_ptr<Module>()> make,
            const App& app = {}, const Overrides& overrides = {});
  Predictor(Predictor&& other) noexcept;
  Predictor& operator=(Predictor&& other) noexcept;
  ~Predictor();

  /// For data from tables. Columns that the model does not use are ignored.
  Prediction predict_row(const Row& row) const;
  std::vector<Prediction> predict_rows(const std::vector<Row>& rows) const;
  /// A text to classify, a prompt, or the user's turn of a chat.
  Prediction predict_text(const std::string& text) const;
  std::vector<Prediction> predict_texts(const std::vector<std::string>& texts) const;
  Prediction predict_picture(const Picture& picture) const;
  std::vector<Prediction> predict_pictures(const std::vector<Picture>& pictures) const;
  /// Runs `predict_step` on tensors, with no preprocessing. The results are on the CPU.
  Batch predict(const Batch& batch) const;

  /// Changes to other weights while threads go on predicting. Each call of theirs uses either the
  /// old ones or the new. If it throws, the old ones stay.
  void update(const Source& source);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace fulmen
