#include <fmt/format.h>
#include <fulmen/callbacks/event_file.h>

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <unistd.h>

namespace fulmen::detail {
namespace {

// Fields of tensorflow.Event.
constexpr int kWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kFileVersion = 3;
constexpr int kEventSummary = 5;

template <class Number>
std::string little_endian(Number value) {
  static_assert(std::endian::native == std::endian::little);
  return {std::bit_cast<std::array<char, sizeof value>>(value).data(), sizeof value};
}

// CRC-32C, which is not zlib's, with the rotation and offset of TensorFlow's records.
std::string masked_checksum(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) != 0 ? 0x82F63B78 : 0);
      table[byte] = crc;
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = kTable[(crc ^ byte) & 0xFFU] ^ (crc >> 8U);
  return little_endian<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string record_of(const Proto& event) {
  const std::string length = little_endian<uint64_t>(event.encoded().size());
  return length + masked_checksum(length) + event.encoded() + masked_checksum(event.encoded());
}

std::atomic<int> event_files_started = 0;

}  // namespace

void Proto::add_varint(uint64_t value) {
  for (; value >= 0x80; value >>= 7U) encoded_ += static_cast<char>(value | 0x80U);
  encoded_ += static_cast<char>(value);
}

Proto& Proto::integer(int field, int64_t value) {
  add_tag(field, 0);
  add_varint(value);
  return *this;
}

Proto& Proto::float32(int field, float value) {
  add_tag(field, 5);
  encoded_ += little_endian(value);
  return *this;
}

Proto& Proto::float64(int field, double value) {
  add_tag(field, 1);
  encoded_ += little_endian(value);
  return *this;
}

Proto& Proto::bytes(int field, std::string_view value) {
  add_tag(field, 2);
  add_varint(value.size());
  encoded_ += value;
  return *this;
}

// TensorBoard reads the files with "tfevents" in their names, in the order of those.
EventFile::EventFile(const std::filesystem::path& folder)
    : file_(folder / fmt::format("events.out.tfevents.{:.6f}.{}.{}", seconds_since_1970(), getpid(),
                                 event_files_started++),
            record_of(Proto()
                          .float64(kWallTime, seconds_since_1970())
                          .bytes(kFileVersion, "brain.Event:2"))) {}

void EventFile::add(const Proto& summary, int64_t step) {
  file_.append(record_of(Proto()
                             .float64(kWallTime, seconds_since_1970())
                             .integer(kEventStep, step)
                             .message(kEventSummary, summary)));
}

}  // namespace fulmen::detail
