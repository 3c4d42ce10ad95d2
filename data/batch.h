#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fulmen {

/// Named tensors whose first dimension counts samples: `Batch{{"x", x}, {"y", y}}`.
class Batch {
 public:
  using Entry = std::pair<std::string, at::Tensor>;

  Batch() = default;
  Batch(std::initializer_list<Entry> entries) : entries_(entries) {}

  /// Throws InputError, with the names that there are, when `name` is not one of them.
  const at::Tensor& operator[](std::string_view name) const;
  bool contains(std::string_view name) const;
  void set(std::string name, at::Tensor tensor);

  /// The number of samples: the length of the first tensor that has one.
  int64_t size() const;
  bool empty() const { return entries_.empty(); }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::vector<Entry> entries_;
};

}  // namespace fulmen
