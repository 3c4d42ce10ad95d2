#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <fulmen/core/state.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fulmen {

class Batch;

namespace detail {
/// The batch on the device, remembering where its tensors came from.
Batch uploaded(const Batch& batch, c10::Device device);
/// Each tensor as `Batch::on_host` gives it.
Batch on_host(const Batch& batch);
Batch on_cpu(const Batch& batch);
/// For a checkpoint or a message. The order of the tensors is kept, since `size` goes by it.
State state_of_batch(const Batch& batch);
Batch batch_of_state(const State& state);
/// `convert(name, tensor)` gives each tensor its new form.
Batch transformed(Batch batch,
                  c10::function_ref<at::Tensor(const std::string&, const at::Tensor&)> convert);
}  // namespace detail

/// Named tensors whose first dimension counts samples: `Batch{{"x", x}, {"y", y}}`.
class Batch {
 public:
  using Entry = std::pair<std::string, at::Tensor>;

  Batch() = default;
  Batch(std::initializer_list<Entry> entries) : entries_(entries) {}

  /// Throws InputError, with the names that there are, when `name` is not one of them.
  const at::Tensor& operator[](std::string_view name) const;
  /// The same tensor on the CPU. For a batch that the trainer has moved to a GPU it is the
  /// original, so counting or checking its values does not wait for the GPU.
  at::Tensor on_host(std::string_view name) const;
  bool contains(std::string_view name) const;
  void set(std::string name, at::Tensor tensor);

  /// The number of samples: the length of the first tensor that has one.
  int64_t size() const;
  bool empty() const { return entries_.empty(); }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  friend Batch detail::uploaded(const Batch& batch, c10::Device device);
  friend Batch detail::transformed(
      Batch batch, c10::function_ref<at::Tensor(const std::string&, const at::Tensor&)> convert);

  std::vector<Entry> entries_;
  std::vector<Entry> originals_;
};

}  // namespace fulmen
