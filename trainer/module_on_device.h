#pragma once

#include <c10/core/Device.h>

#include <optional>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

/// Keeps a module on a device while it lives, and then puts it back where it was.
class ModuleOnDevice {
 public:
  ModuleOnDevice(torch::nn::Module& module, c10::Device device);
  ModuleOnDevice(const ModuleOnDevice&) = delete;
  ModuleOnDevice& operator=(const ModuleOnDevice&) = delete;
  ~ModuleOnDevice();

 private:
  torch::nn::Module& module_;
  /// Unset if it was there already.
  std::optional<c10::Device> home_;
};

}  // namespace fulmen::detail
