#include <fmt/format.h>
#include <fulmen/cli/report.h>
#include <fulmen/cli/report/findings.h>
#include <fulmen/cli/report/page.h>
#include <fulmen/cli/yaml/yaml.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/trainer/settings.h>

#include <ranges>
#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// A run's own folder, or else the runs in it.
std::vector<fs::path> runs_in(const fs::path& given, bool may_be_empty) {
  if (fs::is_regular_file(given) && given.filename() == "metrics.csv") return {given.parent_path()};
  std::vector<fs::path> runs = {given};
  if (!fs::exists(given / "metrics.csv")) runs = version_folders(given);
  std::ranges::reverse(runs);
  std::erase_if(runs, [](const fs::path& run) { return !fs::exists(run / "metrics.csv"); });
  if (!runs.empty()) return runs;
  if (may_be_empty && fs::exists(given / "config.yaml")) {
    note(printable(fmt::format("{} has no metrics.csv, so it is left out.", given.string())));
    return runs;
  }
  throw InputError(fmt::format(
      "{}: {}. Name the version_N folder of a run that logs, or the folder that holds those.",
      given.string(), fs::exists(given) ? "holds no metrics.csv" : "does not exist"));
}

// As many of the paths' last parts as it takes to tell them apart.
std::vector<std::string> short_names(const std::vector<fs::path>& folders) {
  for (ptrdiff_t parts = 1;; ++parts) {
    std::vector<std::string> names;
    for (const fs::path& folder : folders) {
      fs::path name;
      const ptrdiff_t skipped = std::max<ptrdiff_t>(0, std::ranges::distance(folder) - parts);
      for (auto part = std::next(folder.begin(), skipped); part != folder.end(); ++part)
        name /= *part;
      names.push_back(name);
    }
    if (std::set(names.begin(), names.end()).size() == names.size()) return names;
  }
}

Settings settings_in(const fs::path& path) {
  if (!fs::exists(path)) return {};
  const Node config = read_config(path);
  Settings settings = settings_of(config);
  for (const char* start : {"ckpt_path", "weights_path"}) {
    if (const Node* value = config.find(start)) settings[start] = value->brief();
  }
  return settings;
}

bool computes_in_float16(const RunLog& run) {
  if (run.setting("amp.enabled") == "false") return false;
  const std::vector<PrecisionPolicy> policies = all_policies();
  const auto policy =
      std::ranges::find(policies, run.setting("trainer.precision"), &PrecisionPolicy::name);
  if (policy == policies.end() || !c10::isReducedFloatingType(policy->compute_type())) return false;
  const std::string dtype = run.setting("amp.dtype");
  return dtype == "float16" || (dtype != "bfloat16" && policy->compute_type() == at::kHalf);
}

// A page that --output names may be replaced. Under the default name, only an earlier report may.
void refuse_other_file(const fs::path& output, bool is_named) {
  if (!fs::exists(output)) return;
  const std::string start = fs::is_regular_file(output) ? read_file(output, 1024) : "a folder";
  const bool is_page = output.extension() == ".html" || start.starts_with("<!DOCTYPE");
  if (start.empty() || is_report_page(start) ||
      (is_named && is_page && fs::is_regular_file(output)))
    return;
  throw InputError(fmt::format("{}: is there already, and is no {}. Give --output another name.",
                               output.string(), is_named ? "HTML page" : "report of fulmen's"));
}

}  // namespace

std::string write_report(const Arguments& arguments) {
  const auto path_of = [&](const std::string& word) {
    return Codec<fs::path>::read(Node::scalar(word, Location::command_line()));
  };
  std::vector<fs::path> folders;
  for (const std::string& operand : arguments.operands) {
    const bool may_be_empty = !folders.empty() || &operand != &arguments.operands.back();
    for (const fs::path& run : runs_in(path_of(operand), may_be_empty)) {
      if (std::ranges::count(folders, fs::canonical(run)) == 0)
        folders.push_back(fs::canonical(run));
    }
  }
  const fs::path output = path_of(arguments.output.value_or("report.html"));
  if (arguments.output.value_or("").ends_with('/'))
    throw InputError(
        fmt::format("{}: names a folder. Give --output a file's name.", output.string()));
  refuse_other_file(output, /*is_named=*/arguments.output.has_value());

  std::vector<RunLog> runs;
  std::string text;
  for (const std::string& name : short_names(folders)) {
    const fs::path& folder = folders[runs.size()];
    RunLog& run = runs.emplace_back(folder);
    run.name = name;
    run.settings = settings_in(folder / "config.yaml");
    run.is_float16 = computes_in_float16(run);
    for (const std::string& finding : findings_of(run))
      text += fmt::format("{}: {}\n", name, finding);
  }
  create_folder(output.parent_path());
  write_file_atomically(output, {report_page(runs)});
  return printable(fmt::format("{}The report is in {}\n", text, output.string()));
}

}  // namespace fulmen::detail
