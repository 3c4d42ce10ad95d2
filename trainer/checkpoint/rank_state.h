#pragma once

#include <fulmen/core/state.h>

#include <vector>

// How one checkpoint holds the state of several ranks: rank 0's, and for each other rank what
// differs from that.
namespace fulmen::detail {

/// `own` holds each rank's share of the state, rank 0's first.
void add_ranks(State& checkpoint, const std::vector<State>& own);

/// The state that this rank resumes from. In a job of another size than the checkpoint's, all take
/// rank 0's, and rank 0 takes over what every rank had put into an open window.
State state_of_rank(State checkpoint, int64_t rank, int64_t size);

}  // namespace fulmen::detail
