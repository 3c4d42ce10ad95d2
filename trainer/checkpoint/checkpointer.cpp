#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/checkpointer.h>
#include <fulmen/trainer/checkpoint/state_difference.h>

namespace fulmen::detail {

namespace fs = std::filesystem;

void Checkpointer::save(const fs::path& path, bool weights_only) {
  if (!is_sound()) {
    if (sync_.group().rank() == 0) save_after_failure(path, weights_only);
  } else if (weights_only) {
    // Rank 0 must not write before the others have seen which names are free.
    sync_.wait_for_all("save_checkpoint");
    write(path, collector_.for_evaluation());
  } else {
    write(path, everything());
  }
}

void Checkpointer::save_after_failure(fs::path path, bool weights_only) {
  if (const std::optional<fs::path> last =
          health_ == Health::interrupted ? last_path() : std::nullopt) {
    // The signal has had the state saved. A `state_dict` might need the other ranks.
    const State saved = map_checkpoint(SafetensorsFile(*last));
    State state = weights_only ? collector_.weights_of_this_rank() : saved;
    for (const char* part : {"module", "data"}) state.set_part(part, saved.part(part));
    write(path, state);
    return;
  }
  // The failure may have come halfway through a step: there is nothing to resume from, and any file
  // that is there already is worth more than these weights.
  while (fs::exists(path))
    path.replace_filename(path.stem().string() + "-after-error" + path.extension().string());
  write(path, collector_.weights_of_this_rank());
  note(fmt::format("The weights as they stand, with no training state, are in {}", path.string()));
}

State Checkpointer::everything() const {
  sync_.flush("save_checkpoint");
  State state = collector_.everything();
  if (!resume_point_ || !collector_.has_fit()) return state;
  // Going back brings back neither the time spent nor the files that a saver has removed.
  state.merge(way_to_resume_point(state, [this](const std::string& name) {
    return name == "seconds" || collector_.is_a_savers(name);
  }));
  return state;
}

State Checkpointer::way_to_resume_point(
    const State& state, const std::function<bool(const std::string&)>& stays) const {
  const SafetensorsFile& file = resume_file_.value();
  // Piece by piece, or the comparison would bring the whole file into memory.
  const auto is_as_in_file = [&](const std::string& name) {
    const auto entry = file.header().tensors.find(name);
    if (entry == file.header().tensors.end() || !state.tensors().contains(name)) return false;
    const at::Tensor& tensor = state.tensor(name);
    if (tensor.scalar_type() != entry->second.dtype || tensor.sizes() != entry->second.shape)
      return false;
    const at::Tensor stored = as_stored(tensor);
    std::string_view rest = bytes_of(stored);
    file.mapping().stream(entry->second.data, [&](std::string_view piece) {
      if (rest.starts_with(piece)) rest.remove_prefix(piece.size());
    });
    return rest.empty();
  };
  return difference(state, resume_point_.value(), kResumePoint,
                    [&](const std::string& name) { return stays(name) || is_as_in_file(name); });
}

void Checkpointer::write(const fs::path& path, const State& state) {
  last_is_behind_ = true;
  if (sync_.group().rank() != 0) return;
  const Span span("writing checkpoints");
  if (prepared_folders_.insert(path.parent_path()).second)
    prepare_folder(fs::absolute(path).parent_path());
  // Someone may have removed it since.
  create_folder(path.parent_path());
  const std::string checksum = write_checkpoint(path, state);
  if (state.contains(kBatchesKey) && keeps_last_)
    remember_checkpoint(output_.folder(), path, checksum);
}

std::optional<fs::path> Checkpointer::last_path() const {
  return keeps_last_ ? std::optional(last_checkpoint_in(output_.folder())) : std::nullopt;
}

void Checkpointer::save_last() {
  if (const std::optional<fs::path> path = last_path()) {
    const State state = everything();
    // The hooks that end a fit mostly change nothing.
    const auto is_time = [](const std::string& name) { return name == "seconds"; };
    last_is_resume_point_ = last_is_resume_point_ && resume_point_ && fs::exists(*path) &&
                            way_to_resume_point(state, is_time).empty();
    if (!last_is_resume_point_) write(*path, state);
  }
  last_is_behind_ = false;
}

void Checkpointer::mark_resume_point() {
  const std::optional<fs::path> path = last_path();
  if (!path || std::exchange(has_resume_point_, true)) return;
  // In a file, it takes no memory, and it outlasts a hook that fails.
  save_last();
  if (sync_.group().rank() == 0) resume_point_ = map_checkpoint(resume_file_.emplace(*path));
  last_is_resume_point_ = true;
}

void Checkpointer::note_failure(const std::exception& error) {
  health_ =
      dynamic_cast<const Interrupted*>(&error) != nullptr ? Health::interrupted : Health::failed;
}

}  // namespace fulmen::detail
