#include <fulmen/backend/engine.h>
#include <fulmen/core/error.h>
#include <torch/csrc/autograd/engine.h>

namespace fulmen::detail {
namespace {

using torch::autograd::Engine;

thread_local std::function<SavedHooks()> make_saved_hooks;

// Without a factory, it does what LibTorch's own engine does.
struct EngineWithHooks final : Engine {
  // LibTorch starts the GPUs' threads once in a process, for whichever engine runs first.
  EngineWithHooks() {
    get_base_engine().initialize_device_threads_pool();
    start_device_threads();
  }
  SavedHooks get_default_saved_variable_hooks() override {
    return make_saved_hooks ? make_saved_hooks() : nullptr;
  }
};

Engine& engine_with_hooks() {
  static EngineWithHooks engine;
  return engine;
}

}  // namespace

std::function<SavedHooks()>& saved_hooks_factory() {
  const Engine* present = &Engine::get_default_engine();
  if (present == &engine_with_hooks()) return make_saved_hooks;
  if (present != &Engine::get_base_engine()) {
    throw Error(
        "recomputation needs autograd's engine, which Python has taken in this process. Train "
        "without it, or in a program that does not import torch.");
  }
  torch::autograd::set_default_engine_stub(engine_with_hooks);
  return make_saved_hooks;
}

}  // namespace fulmen::detail
