#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <fulmen/core/random.h>

#include <mutex>

namespace fulmen {

void seed_everything(uint64_t seed) { at::manual_seed(seed); }

uint64_t detail::global_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

State detail::random_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  State state;
  state.set_tensor("cpu", generator.get_state());
  return state;
}

void detail::restore_random_state(const State& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state.tensor("cpu"));
}

}  // namespace fulmen
