#pragma once

#include <fulmen/callbacks/event_file.h>
#include <fulmen/core/schema.h>
#include <fulmen/trainer/logger.h>

namespace fulmen {

struct TensorBoardLoggerOptions {
  std::optional<std::filesystem::path> save_dir;
  std::string name = "lightning_logs";
  std::optional<std::string> version;
  std::string prefix;
  std::optional<std::string> sub_dir;

  void describe(Schema& schema);
};

/// Writes scalars, histograms and the run's options for TensorBoard: into the run folder, or with a
/// `save_dir` where Lightning's would.
class TensorBoardLogger : public Logger {
 public:
  using Options = TensorBoardLoggerOptions;
  explicit TensorBoardLogger(const Options& options = {});

  void open(const std::filesystem::path& run_dir) override;
  void log_metrics(const Metrics& metrics, int64_t step) override;
  void log_hyperparams(const std::map<std::string, std::string>& options) override;
  /// Values that are not finite are left out.
  void log_histogram(const std::string& name, const at::Tensor& values, int64_t step) override;
  void flush() override {
    if (file_) file_->restore();
  }

 private:
  std::string tag_of(const std::string& name) const;
  detail::EventFile& file();

  Options options_;
  std::optional<detail::EventFile> file_;
};

}  // namespace fulmen
