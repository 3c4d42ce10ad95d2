#pragma once

#include <fulmen/core/state.h>

#include <string_view>

// Values as bytes, between the ranks of one job. They are read in the order of writing.
namespace fulmen::detail {

template <class T>
concept PlainNumber = std::is_arithmetic_v<T> || std::is_enum_v<T>;

class MessageWriter {
 public:
  MessageWriter& number(PlainNumber auto value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  MessageWriter& text(std::string_view value);
  MessageWriter& state(const State& given);

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class MessageReader {
 public:
  /// The bytes must outlive the reader.
  explicit MessageReader(std::string_view bytes) : rest_(bytes) {}

  template <PlainNumber T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string text() { return std::string(take(number<size_t>())); }
  State state();

  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(size_t count);

  std::string_view rest_;
};

}  // namespace fulmen::detail
