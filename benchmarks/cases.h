#pragma once

#include <chrono>
#include <filesystem>
#include <string>

// The C++ side of each measurement. Each prints one line of JSON, for run.py.
namespace fulmen::bench {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Unscale, clip and AdamW on tensors of one size. `way` is fulmen, aten, aten_2 or bytes.
void time_update(const std::string& way, int64_t tensors, int64_t size);

/// The same on a device, beside a plain copy of as many bytes.
void time_device_update(const std::string& accelerator, const std::string& kernels, int64_t tensors,
                        int64_t size, int64_t runs);

/// The Mlp case as a loop in plain LibTorch.
void time_plain_mlp(const std::string& data, const std::string& weights, int64_t warm_up,
                    int64_t steps);

/// One row through a Predictor, beside the bare forward pass. It writes into `folder`.
void time_prediction(const std::filesystem::path& folder);

}  // namespace fulmen::bench
