#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace fulmen::detail {

/// This process's place among those that a launcher has started.
struct Job {
  /// From the variables of torchrun, of fulmen's own launcher, or of SLURM. Throws InputError if
  /// they are incomplete.
  static std::optional<Job> from_environment();

  /// Whether no rank needs more than loopback to reach the others.
  bool is_on_one_machine() const;

  /// For messages.
  std::string launcher;
  int64_t rank = 0;
  int64_t size = 1;
  int64_t local_rank = 0;
  /// Unset where the launcher does not say, or where the nodes differ.
  std::optional<int64_t> local_size;
  std::optional<int64_t> nodes;

  // The store through which the ranks find each other.
  std::string address;
  uint16_t port = 0;
  /// If false, rank 0 hosts it.
  bool launcher_hosts_store = false;
  /// Sets its keys apart from those of an earlier job in the same store.
  std::string attempt;

  /// fulmen's own launcher watches it, and speaks for the job.
  bool is_supervised = false;
};

/// Set by that launcher.
constexpr const char* kSupervisedVariable = "FULMEN_SUPERVISED";

}  // namespace fulmen::detail
