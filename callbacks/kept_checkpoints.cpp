#include <fmt/format.h>
#include <fulmen/callbacks/kept_checkpoints.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {

bool KeptCheckpoints::contains(const std::filesystem::path& path) const {
  return std::ranges::count(files_, path, &File::path) > 0;
}

ptrdiff_t KeptCheckpoints::rank_of(double score) const {
  return std::ranges::count_if(
      files_, [&](const File& file) { return !(sign_ * score > sign_ * file.score); });
}

bool KeptCheckpoints::admits(double score) const { return limit_ < 0 || rank_of(score) < limit_; }

std::vector<std::filesystem::path> KeptCheckpoints::make_room() {
  std::vector<std::filesystem::path> dropped;
  for (; limit_ > 0 && std::ssize(files_) >= limit_; files_.pop_back())
    dropped.push_back(files_.back().path);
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
  }
  return state;
}

void KeptCheckpoints::load_state_dict(const State& state) {
  files_.clear();
  for (State file = state.part("0"); !file.empty();
       file = state.part(std::to_string(files_.size())))
    files_.push_back({file.text("path"), file.number("score")});
}

}  // namespace fulmen::detail
