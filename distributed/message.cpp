#include <ATen/ops/empty.h>
#include <fulmen/core/error.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/distributed/message.h>

namespace fulmen::detail {

MessageWriter& MessageWriter::text(std::string_view value) {
  number(value.size());
  bytes_ += value;
  return *this;
}

MessageWriter& MessageWriter::state(const State& given) {
  const State value = encoded(given);
  number(value.texts().size());
  for (const auto& [name, content] : value.texts()) text(name).text(content);
  number(value.tensors().size());
  for (const auto& [name, tensor] : value.tensors()) {
    const at::Tensor stored = as_stored(tensor);
    text(name).number(stored.scalar_type()).number(stored.dim());
    for (const int64_t size : stored.sizes()) number(size);
    bytes_ += bytes_of(stored);
  }
  return *this;
}

std::string_view MessageReader::take(size_t count) {
  if (count > rest_.size())
    throw Error("a message from another rank is cut short. Run the same build on every rank.");
  return std::exchange(rest_, rest_.substr(count)).substr(0, count);
}

State MessageReader::state() {
  State value;
  for (auto left = number<size_t>(); left > 0; --left) {
    const std::string name = text();
    value.set_text(name, text());
  }
  for (auto left = number<size_t>(); left > 0; --left) {
    const std::string name = text();
    const auto type = number<at::ScalarType>();
    std::vector<int64_t> sizes(number<int64_t>());
    for (int64_t& size : sizes) size = number<int64_t>();
    const at::Tensor tensor = at::empty(sizes, type);
    std::ranges::copy(take(tensor.nbytes()), static_cast<char*>(tensor.data_ptr()));
    value.set_tensor(name, tensor);
  }
  return decoded(value);
}

}  // namespace fulmen::detail
