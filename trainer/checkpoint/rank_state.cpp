#include <fmt/format.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/rank_state.h>
#include <fulmen/trainer/checkpoint/state_difference.h>

namespace fulmen::detail {
namespace {

constexpr const char* kRanksKey = "progress.ranks";

std::string name_of_rank(int64_t rank) { return fmt::format("rank.{}", rank); }

void take_over_windows(State& state, int64_t saved_size) {
  const State first = state;
  int64_t windows = 0;
  int64_t batches = 0;
  while (first.contains(fmt::format("replay.{}.index", batches))) ++batches;
  for (int64_t rank = 1; rank < saved_size; ++rank) {
    const State other = with_difference(first, name_of_rank(rank));
    if (const State window = other.part("precision.window"); !window.empty())
      state.set_part(fmt::format("precision.window.also.{}", windows++), window);
    for (int64_t batch = 0; other.contains(fmt::format("replay.{}.index", batch)); ++batch)
      state.set_part(fmt::format("replay.{}", batches++),
                     other.part(fmt::format("replay.{}", batch)));
  }
}

}  // namespace

void add_ranks(State& checkpoint, const std::vector<State>& own) {
  if (own.size() > 1) checkpoint.set_integer(kRanksKey, std::ssize(own));
  for (int64_t rank = 1; rank < std::ssize(own); ++rank)
    checkpoint.merge(difference(own.front(), own[rank], name_of_rank(rank)));
}

State state_of_rank(State checkpoint, int64_t rank, int64_t size) {
  const int64_t saved_size = checkpoint.contains(kRanksKey) ? checkpoint.integer(kRanksKey) : 1;
  if (saved_size == size) return with_difference(std::move(checkpoint), name_of_rank(rank));
  if (rank == 0) {
    take_over_windows(checkpoint, saved_size);
  } else if (checkpoint.contains("precision.window.estimate")) {
    // A window without an estimate of its weight loads as an empty one.
    checkpoint.set_number("precision.window.estimate", 0);
    checkpoint.erase_part("replay");
  }
  return checkpoint;
}

}  // namespace fulmen::detail
