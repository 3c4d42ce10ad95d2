#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/csv.h>
#include <fulmen/core/overrides.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/trainer/csv_logger.h>
#include <fulmen/trainer/logging/run_output.h>

#include <algorithm>
#include <thread>

namespace fulmen::detail {

RunOutput::RunOutput(const TrainerOptions& options, Group& group)
    : group_(&group),
      root_(options.default_root_dir),
      loggers_(options.loggers),
      logs_skips_(options.logger && group.rank() == 0) {
  const bool listed = std::ranges::any_of(loggers_, &Logger::replaces_default);
  if (options.logger && !listed) loggers_.insert(loggers_.begin(), std::make_shared<CSVLogger>());
  if (group.rank() != 0) loggers_.clear();
}

void RunOutput::begin(Stage stage, const std::string& config, Settings settings) {
  for (const auto& logger : loggers_) logger->setup(stage);
  if (stage == Stage::fit) {
    folder_.reset();
    plots_.clear();
  }
  config_ = config;
  settings_ = std::move(settings);
}

void RunOutput::share_folder() {
  if (!group_->is_job()) return;
  if (group_->rank() == 0 && !folder_) {
    try {
      std::error_code unknown;
      has_made_root_ = !std::filesystem::exists(root_, unknown);
      reserved_ = create_version_folder(root_);
    } catch (const InputError&) {
      // That is an error only for a run that needs the folder, and comes again when it does.
      has_made_root_ = false;
    }
  }
  const std::string own = (folder_ ? folder_ : reserved_).value_or("");
  const std::string first = group_->exchange("the run folder", own).front();
  if (group_->rank() != 0) folder_ = first.empty() ? root_ : std::filesystem::path(first);
}

void RunOutput::share_whether_used() {
  release_reservation();
  if (group_->first("the end of a run", folder_ ? 1 : 0) == 0) folder_.reset();
}

void RunOutput::release_reservation() noexcept {
  if (!reserved_) return;
  // These fail on a folder that another rank has put something into.
  std::error_code in_use;
  std::filesystem::remove(*std::exchange(reserved_, std::nullopt), in_use);
  if (has_made_root_) std::filesystem::remove(root_, in_use);
}

void RunOutput::end() noexcept {
  release_reservation();
  lock_.reset();
  skips_.reset();
}

void RunOutput::lock_root(bool resumes_last) {
  std::error_code unknown;
  if (group_->rank() != 0 || lock_ || !std::filesystem::is_directory(root_, unknown)) return;
  // The workers of a job that was just killed may take a moment to follow.
  constexpr int kTries = 20;
  for (int tried = 0; lock_.emplace(root_).is_shared() && resumes_last; ++tried) {
    lock_.reset();
    if (tried == kTries) {
      throw OptionError(
          "ckpt_path", fmt::format("is 'last', but a fit is still running under {}. Wait for it or "
                                   "stop it, or give this run another trainer.default_root_dir.",
                                   root_.string()));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

const std::filesystem::path& RunOutput::folder() {
  const bool is_new = !folder_;
  if (!folder_) folder_ = reserved_ ? *reserved_ : create_version_folder(root_);
  const std::filesystem::path& folder = *folder_;
  reserved_.reset();
  if (group_->rank() != 0) return folder;
  create_folder(folder);
  if (!config_.empty() && !std::filesystem::exists(folder / "config.yaml"))
    write_file_atomically(folder / "config.yaml", {config_});
  if (!is_new) return folder;
  for (const auto& logger : loggers_) {
    logger->open(folder);
    logger->log_hyperparams(settings_);
  }
  return folder;
}

void RunOutput::write_row(const Metrics& row, int64_t step) {
  if (loggers_.empty()) return;
  folder();
  for (const auto& logger : loggers_) logger->log_metrics(row, step);
}

void RunOutput::write_histogram(const std::string& name, const at::Tensor& values, int64_t step) {
  struct PlainLogger : Logger {
    void log_metrics(const Metrics& /*metrics*/, int64_t /*step*/) override {}
  };
  const auto keeps_histograms = [](const auto& logger) {
    return overrides<Logger>(*logger, PlainLogger(), &Logger::log_histogram);
  };
  if (group_->rank() != 0 || lacks_histograms_) return;
  lacks_histograms_ = std::ranges::none_of(loggers_, keeps_histograms);
  if (lacks_histograms_) {
    warn(
        "histograms are logged, but no logger keeps them. Add TensorBoardLogger to "
        "trainer.logger.");
    return;
  }
  folder();
  for (const auto& logger : loggers_) logger->log_histogram(name, values, step);
}

void RunOutput::write_plots(Plots plots) {
  if (plots.empty() || loggers_.empty()) return;
  plots.merge(plots_);
  plots_ = std::move(plots);
  detail::write_plots(folder(), plots_);
}

void RunOutput::write_skip(const StepOutcome& outcome, int64_t step) {
  if (!logs_skips_) return;
  LogFile& file = skips_ ? *skips_
                         : skips_.emplace(folder() / "skipped_steps.csv",
                                          "step,optimizer,outcome,loss_scale,reason\n");
  file.append(fmt::format("{},{},{},{},{}\n", step, outcome.optimizer_index,
                          outcome.kind == StepOutcome::Kind::vetoed ? "vetoed" : "non_finite",
                          outcome.loss_scale, csv_cell(outcome.reason)));
}

void RunOutput::flush() {
  if (!folder_) return;
  folder();
  if (skips_) skips_->restore();
  for (const auto& logger : loggers_) logger->flush();
}

}  // namespace fulmen::detail
