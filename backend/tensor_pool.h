#pragma once

#include <map>
#include <set>
#include <unordered_map>

namespace fulmen::detail {

/// Memory for large tensors that nothing smaller shares. In glibc's heap, autograd's small nodes
/// settle in the gaps that activations leave, so that the next activation no longer fits: with
/// recomputation, the heap grew to four times the tensors' size.
///
/// It takes the smallest gap that fits, and joins gaps that touch. It is not thread-safe.
class TensorPool {
 public:
  /// Null if the system has no more.
  void* take(size_t bytes);
  /// False for memory that is not the pool's.
  bool give_back(void* data);
  bool is_unused() const { return in_use_.empty(); }
  /// Hands the unused memory back to the system.
  void trim() const;

 private:
  size_t remove_gap(char* start);
  void add_gap(char* start, size_t size);

  std::map<char*, size_t> gaps_;
  std::set<std::pair<size_t, char*>> by_size_;
  std::unordered_map<void*, size_t> in_use_;
};

}  // namespace fulmen::detail
