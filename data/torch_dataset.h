#pragma once

#include <ATen/ops/stack.h>
#include <fulmen/core/error.h>
#include <fulmen/data/dataset.h>
#include <fulmen/data/prefetcher.h>

#include <memory>
#include <mutex>

namespace fulmen {
namespace detail {

template <class Source>
class TorchDataset : public Dataset {
 public:
  explicit TorchDataset(Source source) : source_(std::move(source)) {}

  int64_t size() const override {
    const auto size = source_.size();
    if (!size)
      throw InputError("the torch::data data set has no size. Make its size() return one.");
    return static_cast<int64_t>(*size);
  }

  Batch load(std::span<const int64_t> rows, uint64_t /*seed*/) const override {
    const std::vector<size_t> indices(rows.begin(), rows.end());
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!is_one_of_several_workers()) lock.lock();
    auto fetched = source_.get_batch(indices);
    if constexpr (requires { fetched.begin(); }) {
      return stacked(fetched);
    } else {
      return named(fetched);
    }
  }

 private:
  static Batch named(const auto& example) {
    Batch batch{{"x", example.data}};
    if constexpr (requires { at::Tensor(example.target); }) batch.set("y", example.target);
    return batch;
  }

  static Batch stacked(const auto& examples) {
    Batch batch;
    for (const Batch::Entry& entry : named(examples.front())) {
      std::vector<at::Tensor> parts;
      parts.reserve(examples.size());
      for (const auto& example : examples) parts.push_back(named(example)[entry.first]);
      batch.set(entry.first, at::stack(parts));
    }
    return batch;
  }

  // `get_batch` is not const, and two loaders may share one data set. Asking for several
  // workers declares it safe for threads.
  mutable Source source_;
  mutable std::mutex mutex_;
};

}  // namespace detail

/// Adapts a `torch::data` data set, with or without a `Stack` transform. An example's `data`
/// becomes "x" and its `target` "y".
template <class Source>
std::shared_ptr<Dataset> from_torch(Source source) {
  return std::make_shared<detail::TorchDataset<Source>>(std::move(source));
}

}  // namespace fulmen
