#include <fulmen/core/text.h>
#include <fulmen/distributed/ddp_strategy.h>

#include <algorithm>

namespace fulmen {

void StrategyOptions::describe(Schema& schema) {
  schema.field("timeout", timeout, "The job ends when a rank keeps the others waiting this long");
  schema.field("heartbeat_timeout", heartbeat_timeout,
               "The job ends when a rank's process gives no sign of life for this long");
  schema.field("bucket_cap_mb", bucket_cap_mb, "Gradients are reduced in buckets of this size")
      .above(0);
  Field hook = schema.field("ddp_comm_hook", ddp_comm_hook, "Send gradients in 16 bits")
                   .one_of({"fp16_compress_hook", "bf16_compress_hook"});
  for (const std::string known : {"fp16_compress_hook", "bf16_compress_hook"})
    hook.alias("torch.distributed.algorithms.ddp_comm_hooks.default_hooks." + known, known);
  schema.field("broadcast_buffers", broadcast_buffers,
               "Give every rank the buffers of rank 0 after each step");
  schema
      .field("process_group_backend", process_group_backend,
             "By default gloo on CPUs, and nccl on GPUs")
      .one_of({"gloo", "nccl"});
  for (const char* option :
       {"find_unused_parameters", "gradient_as_bucket_view", "static_graph", "start_method", "dim",
        "check_reduction", "device_ids", "output_device", "bucket_cap_mb_list"})
    schema.without_effect(option);
  for (const char* option :
       {"accelerator", "parallel_devices", "cluster_environment", "checkpoint_io",
        "precision_plugin", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period",
        "process_group", "delay_all_reduce_named_params", "param_to_hook_all_reduce",
        "mixed_precision", "device_mesh"})
    schema.unsupported(option, {}, "fulmen's DDPStrategy lacks it.");
  schema.unsupported("init_sync", {"true"}, "Every rank starts from rank 0's weights.");
  schema.unsupported("skip_all_reduce_unused_params", {"false"}, "All gradients are reduced.");
}

namespace detail {
namespace {

constexpr std::string_view kDdpNames[] = {"auto",
                                          "ddp",
                                          "ddpstrategy",
                                          "ddp_spawn",
                                          "ddp_fork",
                                          "ddp_notebook",
                                          "ddp_spawn_find_unused_parameters_true",
                                          "ddp_spawn_find_unused_parameters_false",
                                          "ddp_find_unused_parameters_true",
                                          "ddp_find_unused_parameters_false"};

std::string strategy_name(const Node& given) {
  const std::string name = lowercase(given.text.substr(given.text.rfind('.') + 1));
  if (name == "zero" || name == "zerostrategy") return "zero";
  if (std::ranges::count(kDdpNames, name) == 0)
    refuse_value(given, "auto, ddp, zero, or a class such as DDPStrategy");
  return "ddp";
}

}  // namespace

std::shared_ptr<Strategy> make_strategy(const StrategyOptions& options) {
  if (options.custom) return options.custom;
  if (options.name == "zero") return std::make_shared<ZeroStrategy>(options);
  return std::make_shared<DDPStrategy>(options);
}

std::string Codec<StrategyOptions>::name() { return "auto, ddp, zero or a class"; }

StrategyOptions Codec<StrategyOptions>::read(const Node& node) {
  StrategyOptions options;
  if (!node.is_map()) {
    options.name = strategy_name(node);
    return options;
  }
  const Schema schema = schema_of(options);
  // LightningCLI keeps what it passes on to PyTorch's DDP under dict_kwargs.
  for (const Node& entry : node.children) {
    if (entry.key == "class_path") {
      options.name = strategy_name(entry);
    } else if (entry.key == "init_args" || entry.key == "dict_kwargs") {
      read_options(schema, entry, "trainer.strategy." + entry.key);
    } else {
      Node alone = Node::map(node.where);
      alone.children.push_back(entry);
      read_options(schema, alone, "trainer.strategy");
    }
  }
  if (std::min(options.timeout, options.heartbeat_timeout) < Duration(1))
    throw BadValue(node.where, "has a timeout of under a second. Raise it.");
  return options;
}

Node Codec<StrategyOptions>::write(StrategyOptions options) {
  options.custom.reset();
  if (options == StrategyOptions{.name = options.name})
    return Node::string(options.name == "ddp" ? "auto" : options.name);
  const Schema schema = schema_of(options);
  Node object = Node::map();
  object.set("class_path", Node::string(options.name == "ddp" ? "DDPStrategy" : options.name));
  object.set("init_args", write_options(schema));
  return object;
}

}  // namespace detail
}  // namespace fulmen
