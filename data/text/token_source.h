#pragma once

#include <cstdint>
#include <span>

namespace fulmen::detail {

/// A long row of tokens, which any thread may read at any place.
class TokenSource {
 public:
  virtual ~TokenSource() = default;

  virtual int64_t size() const = 0;
  /// Fills `tokens` with those from `offset` on.
  virtual void read(int64_t offset, std::span<int64_t> tokens) const = 0;
};

}  // namespace fulmen::detail
