#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/csv.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/trainer/csv_logger.h>

namespace fulmen {

namespace fs = std::filesystem;

void CSVLoggerOptions::describe(Schema& schema) {
  schema.field("save_dir", save_dir, "Write to save_dir/name/version_N, not to the run folder");
  schema.field("name", name, "The folder under save_dir");
  schema.field("version", version, "A number or a folder name; by default the next free number");
  schema.unsupported("prefix", {""}, "Metrics keep the names that they were logged with.");
  schema.without_effect("flush_logs_every_n_steps");
}

CSVLogger::CSVLogger(const Options& options) : options_(checked(options, "CSVLogger")) {}

void CSVLogger::open(const fs::path& run_dir) {
  fs::path path = detail::logger_folder("CSVLogger", options_.save_dir, options_.name,
                                        options_.version, run_dir) /
                  "metrics.csv";
  // A resumed run comes to the same `version` again, and so does an evaluation of it.
  if (options_.save_dir && fs::exists(path)) {
    const fs::path aside = detail::free_name_beside(path);
    if (is_fit_) fs::rename(path, aside);
    note(is_fit_ ? "CSVLogger: an earlier run's metrics.csv is now " + aside.string()
                 : "CSVLogger: metrics.csv is another run's, so this one writes " + aside.string());
    if (!is_fit_) path = aside;
  }
  columns_ = {"epoch", "lr", "grad_norm", "loss_scale", "step_skipped"};
  known_columns_ = {columns_.begin(), columns_.end()};
  file_.emplace(path, header());
}

std::string CSVLogger::header() const {
  std::string text = "step";
  for (const std::string& name : columns_) text += "," + detail::csv_cell(name);
  return text + '\n';
}

// Rewrites the file: a reader expects the same cells in every line.
void CSVLogger::add_columns(detail::LogFile& file, const Metrics& metrics) {
  const size_t before = columns_.size();
  for (const auto& [name, value] : metrics) {
    if (known_columns_.insert(name).second) columns_.push_back(name);
  }
  if (columns_.size() == before) return;
  file.restore();
  std::string rows;
  for (const char letter : file.records()) {
    if (letter == '\n') rows.append(columns_.size() - before, ',');
    rows += letter;
  }
  file.rewrite(header(), rows);
}

void CSVLogger::flush() {
  if (file_) file_->restore();
}

void CSVLogger::log_metrics(const Metrics& metrics, int64_t step) {
  if (!file_) throw Error("CSVLogger::log_metrics was called before open().");
  add_columns(*file_, metrics);
  std::string line = std::to_string(step);
  for (const std::string& name : columns_) {
    line += ',';
    if (const auto found = metrics.find(name); found != metrics.end()) {
      fmt::format_to(std::back_inserter(line), "{}", found->second);
    }
  }
  file_->append(line + '\n');
}

}  // namespace fulmen
