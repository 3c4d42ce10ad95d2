#pragma once

#include <fulmen/trainer/logger.h>
#include <fulmen/trainer/trainer_options.h>

namespace fulmen::detail {

/// The run folder and the loggers. The folder is made only when something is to go into it, so
/// that a run which is refused leaves nothing behind.
class RunOutput {
 public:
  explicit RunOutput(const TrainerOptions& options);

  /// Begins a Trainer call: in a new folder, or else in the last one.
  void begin(bool new_folder, const std::string& config);

  const std::filesystem::path& folder();
  const std::optional<std::filesystem::path>& existing_folder() const { return folder_; }

  void write_row(const Metrics& row, int64_t step);
  void flush();

 private:
  std::filesystem::path root_;
  std::vector<std::shared_ptr<Logger>> loggers_;
  std::string config_;
  std::optional<std::filesystem::path> folder_;
};

}  // namespace fulmen::detail
