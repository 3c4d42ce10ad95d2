#include <ATen/Parallel.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/kernels/visible_keys.h>

#include <atomic>
#include <cmath>
#include <cstring>

namespace fulmen::detail {
namespace {

// From the first entry that is not `hidden` to the last.
template <class Entry>
Positions range_in(const Entry* row, int64_t count, Entry hidden) {
  constexpr int64_t kStride = 64;
  const auto are_hidden = [=](int64_t first) {
    uint8_t is_seen = 0;
    for (int64_t i = 0; i < kStride; ++i) is_seen |= row[first + i] != hidden;
    return is_seen == 0;
  };
  return vectorized([=] {
    int64_t begin = 0;
    int64_t end = count;
    while (begin + kStride <= end && are_hidden(begin)) begin += kStride;
    while (begin < end && row[begin] == hidden) ++begin;
    while (begin + kStride <= end && are_hidden(end - kStride)) end -= kStride;
    while (begin < end && row[end - 1] == hidden) --end;
    return Positions{begin, end - begin};
  });
}

}  // namespace

Positions joined(Positions a, Positions b) {
  if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
  const int64_t first = std::min(a.first, b.first);
  return {first, std::max(a.end(), b.end()) - first};
}

VisibleKeys::VisibleKeys(const AttentionOperands& operands) : queries_(operands.query.size(2)) {
  const int64_t keys = operands.key.size(2);
  if (operands.mask.defined()) {
    read_mask(operands.mask);
  } else {
    for (int64_t query = 0; query < queries_; ++query)
      ranges_.push_back({0, operands.is_causal ? std::min(keys, query + 1) : keys});
  }
  for (int64_t sample = 0; sample < operands.query.size(0); ++sample) add_spans(sample, keys);
  std::ranges::stable_sort(spans_, std::greater(),
                           [](const Span& span) { return span.queries.count * span.keys.count; });
}

void VisibleKeys::read_mask(const at::Tensor& mask) {
  const auto count_of = [&](int64_t dim) { return mask.stride(dim) == 0 ? 1 : mask.size(dim); };
  const int64_t keys = mask.size(3);
  ranges_.resize(count_of(0) * queries_);
  std::atomic<bool> are_exact = !mask.is_floating_point() && count_of(1) == 1;
  at::parallel_for(0, std::ssize(ranges_), 64, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      Positions& range = ranges_[index] = {0, 0};
      for (int64_t head = 0; head < count_of(1); ++head) {
        const int64_t offset = index / queries_ * mask.stride(0) + head * mask.stride(1) +
                               index % queries_ * mask.stride(2);
        if (mask.is_floating_point()) {
          range = joined(range, range_in(mask.const_data_ptr<float>() + offset, keys, -HUGE_VALF));
          continue;
        }
        const auto* row = static_cast<const uint8_t*>(mask.const_data_ptr()) + offset;
        range = joined(range, range_in(row, keys, uint8_t{0}));
        if (std::memchr(row + range.first, 0, range.count) != nullptr) are_exact = false;
      }
    }
  });
  are_exact_ = are_exact;
}

void VisibleKeys::add_spans(int64_t sample, int64_t keys) {
  // A span has its own calls of `gemm`, which a handful of queries does not repay.
  constexpr int64_t kFewestQueries = 8;
  // The first key that a query from each on sees.
  std::vector<int64_t> lowest(queries_ + 1, keys);
  for (int64_t query = queries_; query-- > 0;) {
    const Positions own = of(sample, query);
    lowest[query] = own.count > 0 ? std::min(own.first, lowest[query + 1]) : lowest[query + 1];
  }
  Span span{sample, {0, 0}, {0, 0}};
  for (int64_t query = 0; query < queries_; ++query) {
    if (span.queries.count >= kFewestQueries && span.keys.count > 0 &&
        span.keys.end() <= lowest[query] && lowest[query] < keys) {
      spans_.push_back(span);
      span = {sample, {query, 0}, {span.keys.end(), 0}};
    }
    ++span.queries.count;
    if (const Positions own = of(sample, query); own.count > 0)
      span.keys.count = std::max(span.keys.count, own.end() - span.keys.first);
  }
  span.keys.count = keys - span.keys.first;
  spans_.push_back(span);
}

}  // namespace fulmen::detail
