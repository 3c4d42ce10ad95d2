#include <fulmen/core/text.h>
#include <fulmen/trainer/devices.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// More than any one machine has; a slip of the finger must not start a million processes.
constexpr int64_t kMostDevices = 1024;

Devices read_gpu_list(const Node& node) {
  Node list = node;
  if (node.is_scalar()) {
    // "0,2", or "1," for that GPU alone.
    list = Node::list(node.where);
    for (std::string item : split(node.text, ',')) {
      std::erase(item, ' ');
      if (!item.empty()) list.children.push_back(Node::scalar(item, node.where));
    }
  }
  const std::vector<int64_t> indices = Codec<std::vector<int64_t>>::read(list);
  const auto is_wrong = [&](int64_t index) {
    return index < 0 || std::ranges::count(indices, index) > 1;
  };
  if (indices.empty() || std::ranges::any_of(indices, is_wrong))
    refuse_value(node, "a list of different GPUs, numbered from 0");
  return Devices::gpus(indices);
}

}  // namespace

std::string Codec<Devices>::name() { return "auto, a count, or a list of GPUs"; }

Devices Codec<Devices>::read(const Node& node) {
  if (lowercase(node.text) == "auto") return {};
  if (node.is_list() || node.text.find(',') != std::string::npos) return read_gpu_list(node);
  const std::optional<int64_t> count = node.as_integer();
  if (!count || *count == 0 || *count < -1 || *count > kMostDevices)
    refuse_value(node, "auto, a count from 1 to 1024, -1 for all GPUs, or a list such as [0, 2]");
  return *count;
}

Node Codec<Devices>::write(const Devices& devices) {
  if (!devices.indices().empty()) return Codec<std::vector<int64_t>>::write(devices.indices());
  return devices.count() ? Codec<int64_t>::write(*devices.count()) : Node::string("auto");
}

}  // namespace fulmen::detail
