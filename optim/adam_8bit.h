#pragma once

#include <fulmen/optim/adam.h>

namespace fulmen {

/// AdamW with one byte for each value of its two averages. Tensors of fewer than 4,096 values keep
/// theirs in float32.
class AdamW8bit final : public detail::AdamWith<AdamWOptions> {
 public:
  using AdamWith::AdamWith;

 private:
  bool has_8_bit_state() const override { return true; }
};

}  // namespace fulmen
