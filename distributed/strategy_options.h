#pragma once

#include <fulmen/core/schema.h>

#include <memory>

namespace fulmen {

class Strategy;

/// `trainer.strategy`, with the options of Lightning's `DDPStrategy`: how several ranks train
/// together.
struct StrategyOptions {
  Duration timeout = std::chrono::minutes(30);
  Duration heartbeat_timeout = std::chrono::seconds(30);
  double bucket_cap_mb = 25;
  /// "fp16_compress_hook" or "bf16_compress_hook".
  std::optional<std::string> ddp_comm_hook;
  bool broadcast_buffers = true;
  /// "gloo" or "nccl".
  std::optional<std::string> process_group_backend;
  /// "ddp" or "zero".
  std::string name = "ddp";
  /// A strategy of your own, in place of that one.
  std::shared_ptr<Strategy> custom;

  void describe(Schema& schema);
  bool operator==(const StrategyOptions&) const = default;
};

namespace detail {

/// The strategy that the options ask for.
std::shared_ptr<Strategy> make_strategy(const StrategyOptions& options);

template <>
struct Codec<StrategyOptions> {
  static std::string name();
  static StrategyOptions read(const Node& node);
  static Node write(StrategyOptions options);
};

}  // namespace detail
}  // namespace fulmen
