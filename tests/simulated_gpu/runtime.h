#pragma once

#include <ATen/core/Generator.h>

// What LibTorch asks of CUDA itself: devices, streams, events and random numbers.
namespace fulmen::simulated {

constexpr c10::DeviceIndex kMostGpus = 2;

/// Both, unless CUDA_VISIBLE_DEVICES lists fewer.
c10::DeviceIndex visible_gpus();
c10::DeviceIndex current_gpu();

/// A CPU's generator for one kernel. This advances the GPU's, which is the default if undefined.
at::Generator draw_from(const at::Generator& of_gpu);

/// An object that outlives every tensor, also one with static storage.
template <class T>
T& forever() {
  static T* const kValue = new T;
  return *kValue;
}

}  // namespace fulmen::simulated
