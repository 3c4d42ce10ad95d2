#include <ATen/ATen.h>
#include <fulmen/models/exported/packing.h>

#include <numeric>

namespace fulmen::detail {
namespace {

constexpr int64_t kNoLabel = -100;

struct PackedRow {
  std::vector<int64_t> rows;
  int64_t length = 0;
};

// The longest first, each to the shortest so far, which leaves them about equally long.
std::vector<PackedRow> dealt_out(const std::vector<int64_t>& lengths, int64_t width) {
  const int64_t total = std::reduce(lengths.begin(), lengths.end());
  std::vector<PackedRow> packed((total - 1) / std::max(width, std::ranges::max(lengths)) + 1);
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t row) { return lengths[row]; });
  for (const int64_t row : order) {
    PackedRow& shortest = *std::ranges::min_element(packed, {}, &PackedRow::length);
    shortest.rows.push_back(row);
    shortest.length += lengths[row];
  }
  return packed;
}

}  // namespace

Batch packed_rows(const at::Tensor& ids, const at::Tensor& labels, const at::Tensor& mask,
                  int64_t width) {
  const auto fits = [&](const at::Tensor& tensor) { return tensor.sizes() == ids.sizes(); };
  if (ids.dim() != 2 || ids.numel() == 0 || ids.is_floating_point() || labels.is_floating_point() ||
      !fits(labels) || (mask.defined() && !fits(mask)))
    return {};
  const at::Tensor positions = at::arange(ids.size(1), at::kLong);
  const at::Tensor ends = positions.add(1).mul(labels.ne(kNoLabel)).amax(1, /*keepdim=*/true);
  if (mask.defined() && mask.ne(1).logical_and(positions.lt(ends)).any().item<bool>()) return {};
  const std::vector<int64_t> lengths(ends.const_data_ptr<int64_t>(),
                                     ends.const_data_ptr<int64_t>() + ends.numel());
  if (std::ranges::max(lengths) < 2) return {};
  const std::vector<PackedRow> packed = dealt_out(lengths, width);
  const std::array sizes{std::ssize(packed),
                         std::ranges::max(packed, {}, &PackedRow::length).length};
  if (sizes[0] * sizes[1] >= ids.numel()) return {};

  // What is left over is rows of one token, without labels.
  Batch batch{{"input_ids", at::zeros(sizes, at::kLong)},
              {"position_ids", at::zeros(sizes, at::kLong)},
              {"labels", at::full(sizes, kNoLabel, at::kLong)}};
  for (int64_t place = 0; place < sizes[0]; ++place) {
    int64_t start = 0;
    for (const int64_t row : packed[place].rows) {
      const int64_t length = lengths[row];
      const auto copy = [&](const char* name, const at::Tensor& values, int64_t first) {
        batch[name][place]
            .slice(0, start + first, start + length)
            .copy_(values.slice(0, first, length));
      };
      copy("input_ids", ids[row], 0);
      copy("position_ids", positions, 0);
      // The row before would be scored on the first label.
      copy("labels", labels[row], 1);
      start += length;
    }
  }
  return batch;
}

}  // namespace fulmen::detail
