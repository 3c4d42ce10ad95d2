#pragma once

#include <fulmen/core/log_file.h>

#include <cstdint>

// TensorBoard's file format: framed records, each a protocol buffer.
namespace fulmen::detail {

/// A protocol buffer that is being written. The few kinds of field that events need are not worth
/// a second copy of protobuf beside LibTorch's own.
class Proto {
 public:
  Proto& integer(int field, int64_t value);
  Proto& float32(int field, float value);
  Proto& float64(int field, double value);
  Proto& bytes(int field, std::string_view value);
  Proto& message(int field, const Proto& value) { return bytes(field, value.encoded_); }

  const std::string& encoded() const { return encoded_; }

 private:
  void add_varint(uint64_t value);
  void add_tag(int field, int wire_type) { add_varint(field * 8 + wire_type); }

  std::string encoded_;
};

class EventFile {
 public:
  /// Starts a new file in the folder. Throws Error if it cannot, as does `add`.
  explicit EventFile(const std::filesystem::path& folder);

  /// Writes a `Summary` at once, so that TensorBoard shows a run as it goes.
  void add(const Proto& summary, int64_t step);
  /// Makes the file again if it has been removed.
  void restore() { file_.restore(); }

 private:
  LogFile file_;
};

}  // namespace fulmen::detail
