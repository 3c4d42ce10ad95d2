#include <fulmen/exported/exported_network.h>
#include <fulmen/exported/network.h>

namespace fulmen {

ExportedNetwork::ExportedNetwork(const std::filesystem::path& path)
    : network_(
          std::make_shared<detail::Network>(path, *this, std::map<std::string, std::string>())) {}

Batch ExportedNetwork::forward(const Batch& inputs) {
  const bool evaluates = !is_training() && network_->manifest().steps.contains(Stage::validate);
  return network_->run(evaluates ? Stage::validate : Stage::fit, inputs);
}

}  // namespace fulmen
