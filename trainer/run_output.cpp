#include <fulmen/core/files.h>
#include <fulmen/trainer/csv_logger.h>
#include <fulmen/trainer/run_output.h>

#include <algorithm>

namespace fulmen::detail {

RunOutput::RunOutput(const TrainerOptions& options)
    : root_(options.default_root_dir), loggers_(options.loggers) {
  const bool listed = std::ranges::any_of(loggers_, [](const auto& logger) {
    const auto* csv = dynamic_cast<const CsvLogger*>(logger.get());
    return csv != nullptr && csv->writes_to_run_dir();
  });
  if (options.logger && !listed) loggers_.insert(loggers_.begin(), std::make_shared<CsvLogger>());
}

void RunOutput::begin(bool new_folder, const std::string& config) {
  if (new_folder) folder_.reset();
  config_ = config;
}

const std::filesystem::path& RunOutput::folder() {
  if (folder_) return *folder_;
  const std::filesystem::path& folder = folder_.emplace(create_version_folder(root_));
  if (!config_.empty()) write_file_atomically(folder / "config.yaml", {config_});
  for (const auto& logger : loggers_) logger->open(folder);
  return folder;
}

void RunOutput::write_row(const Metrics& row, int64_t step) {
  if (loggers_.empty()) return;
  folder();
  for (const auto& logger : loggers_) logger->log_metrics(row, step);
}

void RunOutput::flush() {
  if (!folder_) return;
  for (const auto& logger : loggers_) logger->flush();
}

}  // namespace fulmen::detail
