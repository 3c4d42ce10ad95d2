#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

namespace fulmen::detail {

/// Tensors cut into pieces, of which each of LibTorch's threads gets an equal share. The cuts do
/// not depend on the number of threads.
class Chunks {
 public:
  struct Chunk {
    size_t tensor;
    size_t start;
    size_t count;
    /// The work in all chunks before this one.
    int64_t work_before;
  };

  void add(size_t tensor, size_t elements);

  const std::vector<Chunk>& all() const { return chunks_; }
  enum class Order : uint8_t {
    forward,
    /// Each thread starts with what the last forward pass has left in its cache.
    backward,
    forward_on_one_thread,
  };

  /// Calls `work` with each chunk and its number.
  void run(Order order, c10::function_ref<void(const Chunk&, size_t)> work) const;

 private:
  std::vector<Chunk> chunks_;
  int64_t work_ = 0;
};

}  // namespace fulmen::detail
