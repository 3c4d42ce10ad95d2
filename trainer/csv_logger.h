#pragma once

#include <fulmen/core/log_file.h>
#include <fulmen/core/schema.h>
#include <fulmen/data/data_module.h>
#include <fulmen/trainer/logger.h>

#include <set>

namespace fulmen {

struct CSVLoggerOptions {
  std::optional<std::filesystem::path> save_dir;
  std::string name = "lightning_logs";
  std::optional<std::string> version;

  void describe(Schema& schema);
};

/// Writes `metrics.csv`. Every run has one of these, unless `logger` is false; list another with
/// a `save_dir` to have a copy where Lightning's CSVLogger would put it.
class CSVLogger : public Logger {
 public:
  using Options = CSVLoggerOptions;
  explicit CSVLogger(const Options& options = {});

  bool replaces_default() const override { return !options_.save_dir; }
  void setup(Stage stage) override { is_fit_ = stage == Stage::fit; }
  void open(const std::filesystem::path& run_dir) override;
  void log_metrics(const Metrics& metrics, int64_t step) override;
  void flush() override;

 private:
  std::string header() const;
  void add_columns(detail::LogFile& file, const Metrics& metrics);

  Options options_;
  bool is_fit_ = true;
  std::optional<detail::LogFile> file_;
  /// All but "step", which comes first.
  std::vector<std::string> columns_;
  std::set<std::string> known_columns_;
};

}  // namespace fulmen
