#pragma once

#include <fulmen/core/state.h>

#include <filesystem>

namespace torch::nn {
class Module;
}

namespace fulmen {

/// The weights in a checkpoint, a plain safetensors file, or a file of Python's `torch.save` or of
/// `torch::save`. With a `prefix`, only those whose names start with it, and without it.
State read_weights(const std::filesystem::path& path, const std::string& prefix = "");

/// Changes nothing unless all names and shapes fit; if not `strict`, it loads those that do, and
/// lists the rest. `source` is for the message. Call it before a Trainer does its work: in a hook,
/// use `Context::set_weights`.
void load_weights(const torch::nn::Module& module, const State& weights,
                  const std::string& source = "the weights", bool strict = true);

namespace detail {

/// Parameters and buffers by name.
State weights_of(const torch::nn::Module& module);
/// `borrows` leaves the tensors in the file, as `SafetensorsFile::read` can.
State read_weights_from(const std::filesystem::path& path, const std::string& prefix, bool borrows);

}  // namespace detail
}  // namespace fulmen
