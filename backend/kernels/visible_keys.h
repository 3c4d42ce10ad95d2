#pragma once

#include <fulmen/backend/kernels/attention_heads.h>

namespace fulmen::detail {

/// A range of queries or of keys.
struct Positions {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
};

/// The least range that holds both.
Positions joined(Positions a, Positions b);

/// What a mask says of where attention has work to do.
class VisibleKeys {
 public:
  /// Queries of one sample, and keys that no other queries see. Each packed row is one.
  struct Span {
    int64_t sample;
    Positions queries, keys;
  };

  explicit VisibleKeys(const AttentionOperands& operands);

  /// They cover all queries and keys, and the largest come first.
  const std::vector<Span>& spans() const { return spans_; }
  /// The query sees no key outside this range, in any head.
  Positions of(int64_t sample, int64_t query) const {
    return ranges_[(sample * queries_ + query) % std::ssize(ranges_)];
  }
  /// Whether each query sees all keys in its range, so that the mask need not be read.
  bool are_exact() const { return are_exact_; }

 private:
  void read_mask(const at::Tensor& mask);
  void add_spans(int64_t sample, int64_t keys);

  int64_t queries_;
  /// By sample and query, or by query alone if the samples are alike.
  std::vector<Positions> ranges_;
  bool are_exact_ = true;
  std::vector<Span> spans_;
};

}  // namespace fulmen::detail
