#pragma once

#include <fulmen/models/exported/pattern.h>

namespace fulmen::detail {

/// Several operators that one fast kernel can stand in for.
struct Fusion {
  Pattern pattern;
  /// Takes what the pattern has captured, with None for a place that its match did not use.
  /// Returns an undefined tensor if they do not suit it.
  at::Tensor (*run)(c10::ArrayRef<c10::IValue> captured);
  size_t place_count;
  /// Whether it still matches if the graph returns one of the values on its way.
  bool may_skip_outputs = false;
  bool runs_on_gpu = false;
  /// Its last place is then a flag, which says that only products read its result.
  bool may_round = false;
};

/// Of two that match at one node, the earlier is the better.
const std::vector<Fusion>& fusions();

/// It takes each convolution of a graph that may run channels-last.
const Fusion& channels_last_convolution();

}  // namespace fulmen::detail
