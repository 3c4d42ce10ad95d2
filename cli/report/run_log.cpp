#include <fmt/format.h>
#include <fulmen/cli/report/run_log.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/csv.h>
#include <fulmen/core/mapped_file.h>
#include <fulmen/core/node.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// A CSV file with a header, and usually a step in each row.
class StepTable {
 public:
  explicit StepTable(const fs::path& path, bool has_steps = true)
      : path_(path), file_(path), rest_(file_.bytes()) {
    if (rest_.starts_with("\xEF\xBB\xBF")) rest_.remove_prefix(3);
    if (take_csv_row(rest_, cells_))
      std::ranges::transform(cells_, std::back_inserter(names_), csv_text);
    if (has_steps) step_column_ = index_of("step");
  }

  const std::vector<std::string>& names() const { return names_; }
  size_t index_of(std::string_view name) const {
    const auto found = std::ranges::find(names_, name);
    if (found == names_.end()) refuse(fmt::format("there is no column '{}'", name));
    return found - names_.begin();
  }

  bool next() {
    while (take_csv_row(rest_, cells_)) {
      ++row_;
      if (cells_.size() == 1 && cells_.front().empty()) continue;
      if (cells_.size() == names_.size()) return true;
      refuse(fmt::format("the row has {} cells, and the header {}", cells_.size(), names_.size()));
    }
    return false;
  }

  std::string_view cell(size_t column) const { return cells_[column]; }
  double number(size_t column) const {
    std::string_view text = cells_[column];
    if (text.size() > 2 && text.front() == '"') text = text.substr(1, text.size() - 2);
    double value = NAN;
    const char* const last = std::to_address(text.end());
    const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
    if (end == last && error != std::errc::invalid_argument) return value;
    refuse(fmt::format("'{}' holds '{}', which is no number", names_[column], text.substr(0, 40)));
  }
  double step() const {
    const double step = number(step_column_);
    if (std::isnan(step) || step < 0 || step >= 1e15) refuse("the step is out of range");
    return step;
  }

 private:
  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError(fmt::format("{}:{}: {}. Use the file as fulmen wrote it, or mend that line.",
                                 path_.string(), row_, problem));
  }

  fs::path path_;
  MappedFile file_;
  std::string_view rest_;
  std::vector<std::string_view> cells_;
  std::vector<std::string> names_;
  size_t step_column_ = 0;
  size_t row_ = 1;
};

std::vector<LayerError> read_layer_errors(const fs::path& path) {
  std::vector<LayerError> errors;
  if (!fs::exists(path)) return errors;
  StepTable table(path, /*has_steps=*/false);
  const auto text = [&](const char* name) { return csv_text(table.cell(table.index_of(name))); };
  const auto number = [&](const char* name) { return table.number(table.index_of(name)); };
  while (table.next()) {
    errors.push_back({text("precision"), text("layer"), text("operation"), number("output_error"),
                      number("gradient_error"), number("headroom"), number("underflow")});
  }
  return errors;
}

std::map<std::string, std::vector<Sample>> read_columns(const fs::path& path) {
  StepTable table(path);
  std::vector<std::vector<Sample>> samples(table.names().size());
  std::vector<size_t> wanted;
  for (size_t column = 0; column < samples.size(); ++column) {
    if (table.names()[column] != "step" && table.names()[column] != "epoch")
      wanted.push_back(column);
  }
  while (table.next()) {
    const double step = table.step();
    for (const size_t column : wanted) {
      if (!table.cell(column).empty()) samples[column].push_back({step, table.number(column)});
    }
  }
  std::map<std::string, std::vector<Sample>> columns;
  for (const size_t column : wanted) {
    if (samples[column].empty()) continue;
    if (!std::ranges::is_sorted(samples[column], {}, &Sample::x))
      std::ranges::stable_sort(samples[column], {}, &Sample::x);
    columns[table.names()[column]] = std::move(samples[column]);
  }
  return columns;
}

}  // namespace

RunLog::RunLog(const fs::path& folder)
    : columns(read_columns(folder / "metrics.csv")),
      plots(read_plots(folder)),
      layer_errors(read_layer_errors(folder / kLayerErrorsFile)) {
  if (const fs::path path = folder / "skipped_steps.csv"; fs::exists(path) && !fs::is_empty(path)) {
    StepTable table(path);
    const size_t reason = table.index_of("reason");
    const size_t scale = table.index_of("loss_scale");
    while (table.next())
      skips.push_back({table.step(), csv_text(table.cell(reason)), table.number(scale)});
    has_all_skips = true;
  }
  const std::span<const Sample> logged = column("step_skipped");
  for (const auto& [step, skipped] : logged) {
    if (skipped != 1) continue;
    const std::span<const Sample> scales = column("loss_scale");
    const auto scale = std::ranges::lower_bound(scales, step, {}, &Sample::x);
    skips.push_back({step, "", scale != scales.end() ? scale->y : 1});
  }
  std::ranges::stable_sort(skips, {}, &Skip::step);
  skips.erase(std::ranges::unique(skips, {}, &Skip::step).begin(), skips.end());

  std::vector<double> ends;
  if (!skips.empty()) ends = {skips.front().step, skips.back().step};
  // The steps before the first row were trained too.
  if (logged.size() > 1)
    ends.insert(ends.end(), {std::max(0.0, 2 * logged[0].x - logged[1].x + 1), logged.back().x});
  for (const auto& [column_name, samples] : columns) {
    // An evaluation's values per batch are numbered by batch.
    if (logged.empty() || !column_name.ends_with("_step"))
      ends.insert(ends.end(), {samples.front().x, samples.back().x});
  }
  if (ends.empty()) return;
  first_step = std::ranges::min(ends);
  last_step = std::ranges::max(ends);
}

std::span<const Sample> RunLog::column(const std::string& column_name) const {
  const auto found = columns.find(column_name);
  return found != columns.end() ? std::span(found->second) : std::span<const Sample>();
}

std::vector<std::string> RunLog::losses() const {
  std::vector<std::string> names;
  for (const auto& [column_name, samples] : columns) {
    if (column_name.find("loss") != std::string::npos && column_name != "loss_scale" &&
        !column_name.starts_with("gradients/"))
      names.push_back(column_name);
  }
  return names;
}

std::vector<std::string> RunLog::norms() const {
  std::vector<std::string> names;
  for (const auto& [column_name, samples] : columns) {
    if (column_name.starts_with("grad_norm/")) names.push_back(column_name);
  }
  if (names.empty() && columns.contains("grad_norm")) names.emplace_back("grad_norm");
  return names;
}

std::string RunLog::setting(const std::string& option) const {
  return settings.contains(option) ? settings.at(option) : "";
}

std::optional<double> RunLog::clip_threshold() const {
  const auto number = [this](const char* option) {
    return Node::scalar(setting(option)).as_number();
  };
  const std::optional<double> threshold = number("trainer.gradient_clip_val");
  const bool is_by_norm = setting("trainer.gradient_clip_algorithm") != "value" &&
                          number("trainer.gradient_clip_norm_type").value_or(2) == 2;
  return is_by_norm && threshold > 0 ? threshold : std::nullopt;
}

bool RunLog::is_skipped(double step) const {
  return std::ranges::binary_search(skips, step, {}, &Skip::step);
}

}  // namespace fulmen::detail
