#pragma once

#include <fulmen/core/folder_lock.h>
#include <fulmen/core/formats/plot_file.h>
#include <fulmen/core/log_file.h>
#include <fulmen/distributed/group.h>
#include <fulmen/plugins/step_outcome.h>
#include <fulmen/trainer/logger.h>
#include <fulmen/trainer/settings.h>
#include <fulmen/trainer/trainer_options.h>

namespace fulmen::detail {

/// The run folder and the loggers. The folder is made only when something is to go into it, so
/// that a run which is refused leaves nothing behind.
class RunOutput {
 public:
  /// Only rank 0 of the group writes.
  RunOutput(const TrainerOptions& options, Group& group);

  /// Begins a Trainer call: a fit in a new folder, any other in the last one.
  void begin(Stage stage, const std::string& config, Settings settings);
  /// All ranks call these, at the start and the end. A rank may ask for the folder by itself at any
  /// time, so rank 0 reserves one for all, and removes it again if nothing has gone into it.
  void share_folder();
  void share_whether_used();
  /// Ends the Trainer call.
  void end() noexcept;

  /// Marks `default_root_dir`, once it exists, as one that a fit is saving checkpoints under. If
  /// the fit is to go on from the last of them, it throws when another has done so already.
  void lock_root(bool resumes_last);

  /// It is made again if it has been removed.
  const std::filesystem::path& folder();
  const std::optional<std::filesystem::path>& existing_folder() const { return folder_; }

  void write_row(const Metrics& row, int64_t step);
  void write_histogram(const std::string& name, const at::Tensor& values, int64_t step);
  /// Replaces those of the same names in the run folder's file.
  void write_plots(Plots plots);
  /// Adds a line to `skipped_steps.csv`: `metrics.csv` shows only the steps that it logs.
  void write_skip(const StepOutcome& outcome, int64_t step);
  void flush();

 private:
  void release_reservation() noexcept;

  Group* group_;
  std::filesystem::path root_;
  std::vector<std::shared_ptr<Logger>> loggers_;
  bool logs_skips_;
  std::string config_;
  Settings settings_;
  std::optional<std::filesystem::path> folder_;
  std::optional<std::filesystem::path> reserved_;
  bool has_made_root_ = false;
  bool lacks_histograms_ = false;
  std::optional<FolderLock> lock_;
  std::optional<LogFile> skips_;
  Plots plots_;
};

}  // namespace fulmen::detail
