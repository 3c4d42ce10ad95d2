#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/csv.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/trainer/csv_logger.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fcntl.h>

namespace fulmen {
namespace {

namespace fs = std::filesystem;

fs::path folder_for(const CSVLoggerOptions& options, const fs::path& run_dir) {
  if (!options.save_dir) return run_dir;
  const fs::path folder =
      detail::create_version_folder(*options.save_dir / options.name, options.version);
  if (!fs::exists(folder / "metrics.csv")) return folder;
  // A resumed run comes here again.
  fs::path aside = folder / "metrics-1.csv";
  for (int number = 2; fs::exists(aside); ++number)
    aside.replace_filename(fmt::format("metrics-{}.csv", number));
  fs::rename(folder / "metrics.csv", aside);
  note(fmt::format("CSVLogger: an earlier run's metrics.csv is now {}", aside.string()));
  return folder;
}

}  // namespace

void CSVLoggerOptions::describe(Schema& schema) {
  schema.field("save_dir", save_dir, "Write to save_dir/name/version_N, not to the run folder");
  schema.field("name", name, "The folder under save_dir");
  schema.field("version", version, "A number or a folder name; by default the next free number");
  schema.unsupported("prefix", {""}, "Metrics keep the names that they were logged with.");
  schema.without_effect("flush_logs_every_n_steps");
}

CSVLogger::CSVLogger(const Options& options) : options_(checked(options, "CSVLogger")) {}

void CSVLogger::open(const fs::path& run_dir) {
  path_ = folder_for(options_, run_dir) / "metrics.csv";
  columns_.clear();
  header_size_ = 0;
  add_columns({"epoch", "lr", "grad_norm", "loss_scale", "step_skipped"});
}

// Rewrites the file: a reader expects the same cells in every line.
void CSVLogger::add_columns(const std::vector<std::string>& names) {
  columns_.insert(columns_.end(), names.begin(), names.end());
  std::string text = "step";
  for (const std::string& name : columns_) text += "," + detail::csv_cell(name);
  text += '\n';
  const std::string rows = header_size_ == 0 ? "" : detail::read_file(path_).substr(header_size_);
  header_size_ = text.size();
  for (const char letter : rows) {
    if (letter == '\n') text.append(names.size(), ',');
    text += letter;
  }
  detail::write_file_atomically(path_, {text});
  file_ = detail::Descriptor(path_, O_WRONLY | O_APPEND);
  size_ = text.size();
}

void CSVLogger::log_metrics(const Metrics& metrics, int64_t step) {
  if (path_.empty()) throw Error("CSVLogger::log_metrics was called before open().");
  std::vector<std::string> unseen;
  for (const auto& [name, value] : metrics) {
    if (std::ranges::find(columns_, name) == columns_.end()) unseen.push_back(name);
  }
  if (!unseen.empty()) add_columns(unseen);

  std::string line = std::to_string(step);
  for (const std::string& name : columns_) {
    line += ',';
    if (const auto found = metrics.find(name); found != metrics.end()) {
      fmt::format_to(std::back_inserter(line), "{}", found->second);
    }
  }
  // One write for each line, so that a kill leaves whole lines.
  line += '\n';
  if (!file_.write_all(line)) {
    const std::string cause = std::strerror(errno);
    // A full disk may have taken half of it.
    std::error_code ignored;
    fs::resize_file(path_, size_, ignored);
    throw Error(
        fmt::format("{}: cannot add a row: {}. Check the disk's space.", path_.string(), cause));
  }
  size_ += line.size();
}

}  // namespace fulmen
