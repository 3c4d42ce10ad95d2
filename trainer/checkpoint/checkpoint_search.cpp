#include <fmt/format.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/torch_file.h>
#include <fulmen/core/node.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/relocation.h>

#include <algorithm>
#include <fstream>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// Each line is a checksum, a space and a path from the run's folder. Another run may since have
// taken the path over.
constexpr const char* kListOfOthers = "other_checkpoints.txt";

std::optional<State> metadata_if_readable(const fs::path& path) {
  try {
    return SafetensorsFile(path).metadata();
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<int64_t> batches_in(const State& metadata) {
  return metadata.texts().contains(kBatchesKey)
             ? Node::scalar(metadata.text(kBatchesKey)).as_integer()
             : std::nullopt;
}

// Newest first, by training progress: copying a folder changes its files' times. A file that does
// not tell comes first of all, so that it is tried and its damage is reported.
std::vector<fs::path> checkpoints_of(const fs::path& run_dir) {
  constexpr int64_t kUnknown = std::numeric_limits<int64_t>::max();
  const fs::path last = last_checkpoint_in(run_dir);
  std::vector<std::tuple<int64_t, bool, fs::path>> found;
  std::error_code absent;
  for (fs::recursive_directory_iterator entry(last.parent_path(), absent), end; entry != end;
       entry.increment(absent)) {
    const fs::path& path = entry->path();
    if (path.extension() != ".safetensors" || !entry->is_regular_file(absent)) continue;
    const std::optional<State> metadata = metadata_if_readable(path);
    const std::optional<int64_t> batches = metadata ? batches_in(*metadata) : kUnknown;
    if (batches || path == last) found.emplace_back(batches.value_or(kUnknown), path == last, path);
  }
  std::ifstream others(run_dir / kListOfOthers);
  for (std::string checksum, listed;
       std::getline(others, checksum, ' ') && std::getline(others, listed);) {
    const fs::path path = fs::weakly_canonical(run_dir / listed, absent);
    const State metadata = metadata_if_readable(path).value_or(State());
    if (metadata.texts().contains(kChecksumKey) && metadata.text(kChecksumKey) == checksum)
      found.emplace_back(batches_in(metadata).value_or(0), false, path);
  }
  std::ranges::sort(found, std::greater());
  std::vector<fs::path> paths;
  paths.reserve(found.size());
  for (const auto& [batches, is_last, path] : found) paths.push_back(path);
  return paths;
}

std::optional<FoundCheckpoint> newest_in(const std::vector<fs::path>& run_dirs, Contents contents) {
  std::vector<std::string> problems;
  for (const fs::path& run_dir : run_dirs) {
    for (const fs::path& path : checkpoints_of(run_dir)) {
      try {
        return FoundCheckpoint{
            path, read_checkpoint(SafetensorsFile(path), contents, /*borrows=*/true), problems};
      } catch (const NewerFormat&) {
        throw;
      } catch (const InputError& error) {
        problems.emplace_back(error.what());
      }
    }
  }
  if (problems.empty()) return std::nullopt;
  throw InputError(
      fmt::format("{}\nThere is no whole checkpoint under {} to fall back on. To start afresh, "
                  "leave ckpt_path out.",
                  problems.front(), run_dirs.back().parent_path().string()));
}

// From the state of the first ModelCheckpoint that monitors a metric, or else of the first one.
fs::path best_listed_in(FoundCheckpoint newest) {
  constexpr std::string_view kBest = ".kept.0.path";
  Relocation::of_checkpoint(newest.path, newest.state).apply_to(newest.state);
  std::optional<fs::path> best;
  const State callbacks = newest.state.part("callbacks");
  for (const auto& [name, path] : callbacks.texts()) {
    if (!name.ends_with(kBest)) continue;
    const std::string ranking = name.substr(0, name.size() - kBest.size()) + ".ranked_by";
    if (callbacks.contains(ranking) && !callbacks.text(ranking).starts_with(' ')) return path;
    if (!best) best = path;
  }
  if (best) return *best;
  throw OptionError(
      "ckpt_path",
      fmt::format("is 'best', but the run of {} has ranked no checkpoints. Use 'last', "
                  "or fit with a ModelCheckpoint that has a 'monitor'.",
                  newest.path.string()));
}

}  // namespace

fs::path last_checkpoint_in(const fs::path& run_dir) {
  return run_dir / "checkpoints" / "last.safetensors";
}

void remember_checkpoint(const fs::path& run_dir, const fs::path& path,
                         const std::string& checksum) {
  std::error_code absent;
  if (fs::equivalent(fs::absolute(path).parent_path(), last_checkpoint_in(run_dir).parent_path(),
                     absent) &&
      path.extension() == ".safetensors")
    return;
  std::ofstream(run_dir / kListOfOthers, std::ios::app)
      << checksum << ' ' << fs::proximate(path, run_dir, absent).string() << '\n';
}

std::string FoundCheckpoint::label() const {
  constexpr const char* kStep = "progress.global_step";
  return state.contains(kStep) ? fmt::format("{} (step {})", path.string(), state.integer(kStep))
                               : path.string();
}

bool is_search_word(const fs::path& ckpt_path) {
  std::error_code absent;
  return ckpt_path == "last" || (ckpt_path == "best" && !fs::is_regular_file(ckpt_path, absent));
}

std::optional<FoundCheckpoint> newest_header_in(const fs::path& run_dir) {
  for (const fs::path& path : checkpoints_of(run_dir)) {
    if (std::optional<State> header = metadata_if_readable(path))
      return FoundCheckpoint{path, std::move(*header)};
  }
  return std::nullopt;
}

void refuse_fallback(const FoundCheckpoint& found) {
  if (found.passed_over.empty()) return;
  throw InputError(
      fmt::format("{}\nThe newest whole checkpoint is {}. To use it, name it as ckpt_path.",
                  found.passed_over.front(), found.path.string()));
}

std::optional<FoundCheckpoint> find_checkpoint(const fs::path& ckpt_path,
                                               const std::vector<fs::path>& run_dirs,
                                               Contents contents) {
  if (ckpt_path == "last") return newest_in(run_dirs, contents);
  fs::path path = ckpt_path;
  if (is_search_word(ckpt_path)) {
    std::optional<FoundCheckpoint> newest = newest_in(run_dirs, Contents::none);
    if (!newest) return std::nullopt;
    path = best_listed_in(std::move(*newest));
  }
  if (is_torch_file(path)) {
    throw InputError(
        fmt::format("{}: was written by PyTorch, and only fulmen's checkpoints can be resumed. "
                    "To start from the weights in it, pass it as weights_path.",
                    path.string()));
  }
  return FoundCheckpoint{path, read_checkpoint(SafetensorsFile(path), contents, /*borrows=*/true)};
}

}  // namespace fulmen::detail
