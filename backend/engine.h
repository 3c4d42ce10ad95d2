#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>
#include <memory>

namespace fulmen::detail {

using SavedHooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

/// While this is set, it makes the hooks of each tensor that autograd saves on this thread, like
/// Python's `saved_tensors_hooks`. The first call replaces autograd's engine, since C++ has no
/// other way in. Throws if Python has the engine.
std::function<SavedHooks()>& saved_hooks_factory();

}  // namespace fulmen::detail
