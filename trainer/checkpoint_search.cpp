#include <fmt/format.h>
#include <fulmen/core/files.h>
#include <fulmen/core/node.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/core/torch_file.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/trainer/checkpoint.h>
#include <fulmen/trainer/checkpoint_search.h>

#include <algorithm>
#include <fstream>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// Each line is a checksum, a space and a path. Another run may since have taken the path over.
constexpr const char* kListOfOthers = "other_checkpoints.txt";

std::optional<State> metadata_if_readable(const fs::path& path) {
  try {
    return read_safetensors_metadata(path);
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
  for (std::string checksum, path;
       std::getline(others, checksum, ' ') && std::getline(others, path);) {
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
      << checksum << ' ' << fs::absolute(path).string() << '\n';
}

std::string FoundCheckpoint::label() const {
  constexpr const char* kStep = "progress.global_step";
  return state.contains(kStep) ? fmt::format("{} (step {})", path.string(), state.integer(kStep))
                               : path.string();
}

std::optional<FoundCheckpoint> find_checkpoint(const fs::path& ckpt_path, const fs::path& root) {
  if (ckpt_path != "last") {
    if (is_torch_file(ckpt_path)) {
      throw InputError(
          fmt::format("{}: was written by PyTorch, and only fulmen's checkpoints can be resumed. "
                      "To start from the weights in it, pass it as weights_path.",
                      ckpt_path.string()));
    }
    return FoundCheckpoint{ckpt_path, read_checkpoint(ckpt_path)};
  }
  std::vector<std::string> problems;
  for (const fs::path& run_dir : version_folders(root)) {
    for (const fs::path& path : checkpoints_of(run_dir)) {
      try {
        return FoundCheckpoint{path, read_checkpoint(path), problems};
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
                  problems.front(), root.string()));
}

}  // namespace fulmen::detail
