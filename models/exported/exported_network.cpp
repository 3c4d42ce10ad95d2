#include <fulmen/models/exported/exported_network.h>
#include <fulmen/models/exported/network.h>

namespace fulmen {

ExportedNetwork::ExportedNetwork(const std::filesystem::path& path, bool allow_baked_mode)
    : network_(
          std::make_shared<detail::Network>(path, *this, std::map<std::string, std::string>())),
      allow_baked_mode_(allow_baked_mode) {}

Batch ExportedNetwork::forward(const Batch& inputs) {
  if (const auto problem = network_->baked_mode_problem(is_training());
      problem && !allow_baked_mode_)
    throw InputError(*problem);
  const bool evaluates = !is_training() && network_->manifest().steps.contains(Stage::validate);
  return network_->run(evaluates ? Stage::validate : Stage::fit, inputs).tensors;
}

}  // namespace fulmen
