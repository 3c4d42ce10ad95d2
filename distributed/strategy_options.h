#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// The options of Lightning's `DDPStrategy`: how several ranks train together.
struct StrategyOptions {
  Duration timeout = std::chrono::minutes(30);
  Duration heartbeat_timeout = std::chrono::seconds(30);
  double bucket_cap_mb = 25;
  /// "fp16_compress_hook" or "bf16_compress_hook".
  std::optional<std::string> ddp_comm_hook;
  bool broadcast_buffers = true;
  /// "gloo" or "nccl".
  std::optional<std::string> process_group_backend;

  void describe(Schema& schema);
  bool operator==(const StrategyOptions&) const = default;
};

namespace detail {

template <>
struct Codec<StrategyOptions> {
  static std::string name();
  static StrategyOptions read(const Node& node);
  static Node write(StrategyOptions options);
};

}  // namespace detail
}  // namespace fulmen
