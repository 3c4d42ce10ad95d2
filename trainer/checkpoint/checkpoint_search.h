#pragma once

#include <fulmen/trainer/checkpoint/checkpoint.h>

#include <filesystem>
#include <optional>

namespace fulmen::detail {

/// Where a run keeps its newest state.
std::filesystem::path last_checkpoint_in(const std::filesystem::path& run_dir);

/// Lets the search find a checkpoint that the run has saved outside its own `checkpoints` folder.
void remember_checkpoint(const std::filesystem::path& run_dir, const std::filesystem::path& path,
                         const std::string& checksum);

struct FoundCheckpoint {
  /// The path, and the step if it holds one.
  std::string label() const;

  std::filesystem::path path;
  State state;
  /// What is wrong with each newer one.
  std::vector<std::string> passed_over;
};

/// Whether `ckpt_path` is "last" or "best", rather than the name of a file.
bool is_search_word(const std::filesystem::path& ckpt_path);

/// The text entries of the run's newest checkpoint whose header can be read. They are not verified.
std::optional<FoundCheckpoint> newest_header_in(const std::filesystem::path& run_dir);

/// The checkpoint that `ckpt_path` stands for: the file itself; for "last", the newest whole one in
/// `run_dirs`, which are newest first; for "best", the one that the same run ranks first. Nothing
/// if they have none at all; InputError if they have only damaged ones.
std::optional<FoundCheckpoint> find_checkpoint(const std::filesystem::path& ckpt_path,
                                               const std::vector<std::filesystem::path>& run_dirs,
                                               Contents contents);

/// Throws InputError if a newer one is damaged. Training can make up for that, but results cannot.
void refuse_fallback(const FoundCheckpoint& found);

}  // namespace fulmen::detail
