#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fulmen/cli/untrained.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/models/exported/exported.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/mlp.h>

namespace fulmen::detail {
namespace {

// A class of the user's may load weights of its own, so it is built again with another seed.
bool has_random_weights(const Config& config, const Module& module) {
  if (dynamic_cast<const Exported*>(&module) != nullptr) return false;
  if (dynamic_cast<const Mlp*>(&module) != nullptr) return true;
  if (const auto* gpt = dynamic_cast<const Gpt*>(&module)) return !gpt->is_pretrained();
  const OwnGenerator other(at::detail::createCPUGenerator(mix(config.seed, 1)));
  return !std::ranges::equal(module.parameters(), config.model.value().build()->parameters(),
                             same_bits);
}

}  // namespace

void UntrainedOptions::describe(Schema& schema) {
  schema.field("allow_untrained", allow_untrained,
               "Go on with the model's first weights, without ckpt_path or weights_path");
}

void refuse_random_weights(const std::string& command, const Config& config, const Module& module) {
  if (config.ckpt_path || config.weights_path) return;
  const bool has_run =
      std::ranges::any_of(version_folders(config.trainer.default_root_dir),
                          [](const auto& run) { return newest_header_in(run).has_value(); });
  if ((command == "predict" || has_run) && config.trainer.fast_dev_run == 0 &&
      has_random_weights(config, module)) {
    throw OptionError("ckpt_path",
                      fmt::format("is not set, so {} would use random weights. Pass --ckpt_path "
                                  "last, best or FILE; or --allow_untrained true to mean that.",
                                  command));
  }
  note("note: neither ckpt_path nor weights_path is set, so the model has its initial weights.");
}

}  // namespace fulmen::detail
