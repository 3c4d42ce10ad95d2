#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/core/mapped_file.h>

#include <map>
#include <memory>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace fulmen::detail {

constexpr std::string_view kZipMagic = "PK\x03\x04";

/// A zip file as PyTorch writes them. It throws InputError with the bare cause, or c10::Error.
class ZipReader {
 public:
  /// The bytes must outlive this. If they are a `mapping`'s, what has been read leaves memory
  /// again.
  explicit ZipReader(std::string_view file, const MappedFile* mapping = nullptr);
  /// From now on large records stay in that mapping. See `bytes_in_file`.
  void borrow_from(std::shared_ptr<const MappedFile> mapping) { lender_ = std::move(mapping); }

  bool contains(const std::string& name) const;
  std::vector<std::string> names() const;
  /// A record's bytes. Each is read once, so tensors that are views of one share their memory.
  const at::Tensor& record(const std::string& name);

 private:
  std::string_view file_;
  std::shared_ptr<const MappedFile> lender_;
  size_t unread_;
  std::shared_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
  std::map<std::string, at::Tensor> records_;
};

/// A view of `bytes`, with strides and offset in elements. Throws InputError if it does not fit.
at::Tensor tensor_in(const at::Tensor& bytes, at::ScalarType type, at::IntArrayRef shape,
                     at::IntArrayRef strides, int64_t offset);

}  // namespace fulmen::detail
