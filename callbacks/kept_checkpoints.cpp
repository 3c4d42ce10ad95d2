#include <fmt/format.h>
#include <fulmen/callbacks/kept_checkpoints.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

std::optional<std::string> checksum_in(const std::filesystem::path& path) {
  try {
    return SafetensorsFile(path).metadata().text(kChecksumKey);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

bool KeptCheckpoints::File::is_intact() const {
  const std::optional<std::string> found = checksum_in(path);
  return found && (checksum.empty() || found == checksum);
}

void KeptCheckpoints::note_checksum(const std::filesystem::path& path) {
  const auto file = std::ranges::find(files_, path, &File::path);
  if (file != files_.end()) file->checksum = checksum_in(path).value_or("");
}

bool KeptCheckpoints::contains(const std::filesystem::path& path) const {
  return std::ranges::count(files_, path, &File::path) > 0;
}

ptrdiff_t KeptCheckpoints::rank_of(double score) const {
  return std::ranges::count_if(
      files_, [&](const File& file) { return !(sign_ * score > sign_ * file.score); });
}

bool KeptCheckpoints::admits(double score) const { return limit_ < 0 || rank_of(score) < limit_; }

std::vector<KeptCheckpoints::File> KeptCheckpoints::make_room() {
  std::vector<File> dropped;
  for (; limit_ > 0 && std::ssize(files_) >= limit_; files_.pop_back())
    dropped.push_back(files_.back());
  return dropped;
}

void KeptCheckpoints::add(const std::filesystem::path& path, double score) {
  // Without a version counter, a new file takes the place of an old one of its name.
  std::erase_if(files_, [&](const File& file) { return file.path == path; });
  files_.insert(files_.begin() + rank_of(score),
                {path, std::isnan(score) ? -sign_ * HUGE_VAL : score});
  constexpr size_t kRemembered = 16;
  if (limit_ < 0 && files_.size() > kRemembered) files_.resize(kRemembered);
}

State KeptCheckpoints::state_dict() const {
  State state;
  for (size_t rank = 0; rank < files_.size(); ++rank) {
    state.set_text(fmt::format("{}.path", rank), files_[rank].path.string());
    state.set_number(fmt::format("{}.score", rank), files_[rank].score);
    state.set_text(fmt::format("{}.checksum", rank), files_[rank].checksum);
  }
  return state;
}

void KeptCheckpoints::load_state_dict(const State& state) {
  files_.clear();
  for (State file = state.part("0"); !file.empty();
       file = state.part(std::to_string(files_.size())))
    files_.push_back({file.text("path"), file.number("score"),
                      file.contains("checksum") ? file.text("checksum") : ""});
}

}  // namespace fulmen::detail
