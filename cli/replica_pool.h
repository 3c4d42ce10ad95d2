#pragma once

#include <fulmen/cli/replica.h>

#include <condition_variable>
#include <mutex>

namespace fulmen::detail {

/// Lends each thread a replica. It builds another when all are busy, up to one for each core.
class ReplicaPool {
 public:
  /// Builds the first.
  explicit ReplicaPool(SavedModel saved);

  const Node& lineage() const { return saved_.lineage; }

  auto with_replica(const auto& use) {
    std::unique_ptr<Replica> replica = take();
    const auto afterwards = c10::make_scope_exit([&] { give_back(std::move(replica)); });
    return use(*replica);
  }

 private:
  std::unique_ptr<Replica> take();
  void give_back(std::unique_ptr<Replica> replica);
  /// Null if it fails, as when the model's files are gone by now.
  std::unique_ptr<Replica> another(size_t number) const;

  SavedModel saved_;
  /// The first replica's, which all share.
  std::vector<at::Tensor> parameters_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::unique_ptr<Replica>> idle_;
  size_t count_ = 1;
  size_t most_;
  /// One at a time, since each holds weights of its own until it is built.
  bool is_building_ = false;
};

}  // namespace fulmen::detail
