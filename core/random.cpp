#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <fulmen/core/random.h>

#include <mutex>

namespace fulmen {
namespace {

void for_each_generator(c10::Device device, const auto& visit) {
  const auto visit_one = [&](const std::string& name, c10::Device owner) {
    at::Generator generator = at::globalContext().defaultGenerator(owner);
    const std::scoped_lock lock(generator.mutex());
    visit(name, generator);
  };
  visit_one("cpu", c10::kCPU);
  if (device.is_cuda()) visit_one("cuda", device);
}

}  // namespace

void seed_everything(uint64_t seed) { at::manual_seed(seed); }

uint64_t detail::global_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

State detail::random_state(c10::Device device) {
  State state;
  for_each_generator(device, [&](const std::string& name, const at::Generator& generator) {
    state.set_tensor(name, generator.get_state());
  });
  return state;
}

void detail::restore_random_state(const State& state, c10::Device device) {
  for_each_generator(device, [&](const std::string& name, at::Generator& generator) {
    if (state.contains(name)) generator.set_state(state.tensor(name));
  });
}

void detail::branch_random_state(uint64_t branch, c10::Device device) {
  uint64_t seed = branch;
  for_each_generator(device, [&](const std::string& name, at::Generator& generator) {
    if (name == "cpu") seed = mix(generator.get<at::CPUGeneratorImpl>()->random64(), branch);
    generator.set_current_seed(seed);
  });
}

}  // namespace fulmen
