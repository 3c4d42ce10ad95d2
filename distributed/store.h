#pragma once

#include <c10/util/intrusive_ptr.h>
#include <fulmen/core/option_types.h>
#include <fulmen/distributed/job.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

// The key-value store in which a job's processes meet, and leave word for each other.
namespace fulmen::detail {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// Serves the store at the job's address, for as long as the result lives. A port of 0 is replaced
/// by a free one.
StorePointer host_store(Job& job);
/// A connection of its own. It waits up to `timeout` for the host to come up.
StorePointer connect_to_store(const Job& job, Duration timeout);

/// Gives the job an `attempt` that is new, and the same on every rank. torchrun keeps its store
/// when it starts the ranks again, and its count of restarts may differ between the nodes.
void agree_on_attempt(Job& job, Duration timeout);

std::optional<std::string> look_up(c10d::Store& store, const std::string& key);

/// Where a rank shows that it lives. It is absent until the rank has joined.
std::string pulse_key(int64_t rank);
/// The last pulse of a rank that has ended in good order.
constexpr const char* kLastPulse = "left";

/// What has ended a job.
struct Failure {
  bool is_printed_by(int64_t other) const { return is_confessed && rank == other; }

  int64_t rank = 0;
  /// A sentence that names the rank.
  std::string text;
  /// The rank has reported it itself, and so lives to print it.
  bool is_confessed = false;
};

/// Keeps only the job's first failure, since later ones follow from it. Returns the first.
Failure record_failure(c10d::Store& store, const Failure& failure);
std::optional<Failure> recorded_failure(c10d::Store& store);

/// How long the ranks have to wind down after a failure, before they are ended by force.
constexpr Duration kTimeToWindDown(15);

}  // namespace fulmen::detail
