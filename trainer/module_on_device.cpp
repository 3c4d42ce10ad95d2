#include <fulmen/backend/shared_storage.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/module_on_device.h>
#include <torch/nn/module.h>

namespace fulmen::detail {
namespace {

void move_module(torch::nn::Module& module, c10::Device device) {
  std::vector<at::Tensor> tensors = module.parameters();
  // The gradients would stay behind.
  for (const at::Tensor& parameter : tensors) parameter.mutable_grad().reset();
  for (const at::Tensor& buffer : module.buffers()) tensors.push_back(buffer);
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  const std::vector<at::Tensor> moved = converted_together(tensors, device);
  for (size_t index = 0; index < tensors.size(); ++index) tensors[index].set_data(moved[index]);
  // A module may override this, to move more or to lay its weights out anew.
  module.to(device);
}

}  // namespace

ModuleOnDevice::ModuleOnDevice(torch::nn::Module& module, c10::Device device) : module_(module) {
  for (const std::vector<at::Tensor>& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (!home_ && tensor.defined() && tensor.device() != device) home_ = tensor.device();
    }
  }
  if (home_) move_module(module, device);
}

ModuleOnDevice::~ModuleOnDevice() {
  try {
    if (home_) move_module(module_, *home_);
  } catch (const std::exception& error) {
    warn("the module could not be moved back from its device: " + message_of(error));
  }
}

}  // namespace fulmen::detail
