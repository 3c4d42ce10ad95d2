#pragma once

#include <fulmen/core/option_types.h>

namespace fulmen {

/// `trainer.devices`: how many processes to train in on each node, or on which GPUs.
class Devices {
 public:
  /// Those that the job was launched with; without one, all GPUs, or one process on the CPU.
  Devices() = default;
  /// -1 is all GPUs.
  // NOLINTNEXTLINE(google-explicit-constructor): `.devices = 2` should just work.
  Devices(int64_t count) : count_(count) {}
  static Devices gpus(std::vector<int64_t> indices) {
    Devices devices(std::ssize(indices));
    devices.indices_ = std::move(indices);
    return devices;
  }

  std::optional<int64_t> count() const { return count_; }
  const std::vector<int64_t>& indices() const { return indices_; }

 private:
  std::optional<int64_t> count_;
  std::vector<int64_t> indices_;
};

namespace detail {

template <>
struct Codec<Devices> {
  static std::string name();
  static Devices read(const Node& node);
  static Node write(const Devices& devices);
};

}  // namespace detail
}  // namespace fulmen
