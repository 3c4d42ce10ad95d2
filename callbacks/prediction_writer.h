#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

namespace detail {
class PredictionColumns;
class TableWriter;
}  // namespace detail

struct PredictionWriterOptions {
  /// Unset, it is `predictions.csv` in the run folder.
  std::optional<std::filesystem::path> output;

  void describe(Schema& schema);
};

/// Writes a row for each sample that is predicted, batch by batch: its name, and for a classifier
/// the class and the probabilities.
class PredictionWriter : public Callback {
 public:
  using Options = PredictionWriterOptions;
  explicit PredictionWriter(const Options& options = {});

  void setup(Context& context, Stage stage) override;
  void on_predict_batch_end(Context& context, const Batch& prediction, const Batch& batch,
                            int64_t index) override;
  void on_predict_epoch_end(Context& context) override;
  void teardown(Context& context, Stage stage) override;

 private:
  /// Rank 0 writes what each rank has. False if none has anything.
  bool write_round(Context& context, const std::string& message);
  void write(Context& context, const Batch& prediction, int64_t samples);

  Options options_;
  std::shared_ptr<detail::PredictionColumns> columns_;
  std::shared_ptr<detail::TableWriter> writer_;
};

}  // namespace fulmen
