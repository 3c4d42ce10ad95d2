#include <fmt/format.h>
#include <fulmen/core/csv.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/trainer/csv_logger.h>
#include <fulmen/trainer/run_output.h>

#include <algorithm>
#include <fcntl.h>

namespace fulmen::detail {

RunOutput::RunOutput(const TrainerOptions& options, Group& group)
    : group_(&group), root_(options.default_root_dir), loggers_(options.loggers) {
  const bool listed = std::ranges::any_of(loggers_, [](const auto& logger) {
    const auto* csv = dynamic_cast<const CSVLogger*>(logger.get());
    return csv != nullptr && csv->writes_to_run_dir();
  });
  if (options.logger && !listed) loggers_.insert(loggers_.begin(), std::make_shared<CSVLogger>());
  if (group.rank() != 0) loggers_.clear();
}

void RunOutput::begin(bool new_folder, const std::string& config, Settings settings) {
  if (new_folder) folder_.reset();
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

const std::filesystem::path& RunOutput::folder() {
  if (folder_) return *folder_;
  const std::filesystem::path& folder =
      folder_.emplace(reserved_ ? *reserved_ : create_version_folder(root_));
  reserved_.reset();
  if (!config_.empty()) write_file_atomically(folder / "config.yaml", {config_});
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
  if (loggers_.empty()) return;
  folder();
  for (const auto& logger : loggers_) logger->log_histogram(name, values, step);
}

void RunOutput::write_skip(const StepOutcome& outcome, int64_t step) {
  const std::filesystem::path path = folder() / "skipped_steps.csv";
  std::string text =
      std::filesystem::exists(path) ? "" : "step,optimizer,outcome,loss_scale,reason\n";
  text += fmt::format("{},{},{},{},{}\n", step, outcome.optimizer_index,
                      outcome.kind == StepOutcome::Kind::vetoed ? "vetoed" : "non_finite",
                      outcome.loss_scale, csv_cell(outcome.reason));
  if (Descriptor(path, O_WRONLY | O_CREAT | O_APPEND).write_all(text)) return;
  throw Error(fmt::format("{}: cannot add a row. Check the disk's space.", path.string()));
}

void RunOutput::flush() {
  if (!folder_) return;
  for (const auto& logger : loggers_) logger->flush();
}

}  // namespace fulmen::detail
