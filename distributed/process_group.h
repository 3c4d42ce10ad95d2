#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace fulmen {

namespace detail {
class Group;
}

/// A collective that is under way.
template <class Result>
struct Work {
  std::function<bool()> is_ready = [] { return true; };
  /// Call it once.
  std::function<Result()> wait;
};

/// The ranks that train together, and the collectives between them. Every rank must make the same
/// calls in the same order. Each call throws once a rank has died, stalled or failed.
class ProcessGroup {
 public:
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  virtual ~ProcessGroup() = default;

  virtual int64_t rank() const = 0;
  virtual int64_t size() const = 0;

  /// Every rank's message, by rank. It goes between the hosts, and so waits for no GPU. Throws if
  /// the ranks give different purposes, rather than mixing up their bytes.
  std::vector<std::string> exchange(std::string_view purpose, std::string_view message = "") {
    return start_exchange(purpose, message).wait();
  }
  /// Make no other call until it has been waited for.
  virtual Work<std::vector<std::string>> start_exchange(std::string_view purpose,
                                                        std::string_view message) = 0;

  // These trust that the ranks' tensors have the same shapes and types.
  /// Sums the tensor over all ranks, in place.
  virtual Work<void> all_reduce(const at::Tensor& tensor) = 0;
  /// Gives the tensors the values that they have on rank `root`.
  virtual Work<void> broadcast(const std::vector<at::Tensor>& tensors, int64_t root) = 0;
  /// Every rank's tensor, along a new first dimension.
  virtual Work<at::Tensor> all_gather(const at::Tensor& tensor) = 0;

 private:
  // No one else may derive, so that calls can be added.
  friend class detail::Group;
  ProcessGroup() = default;
};

}  // namespace fulmen
