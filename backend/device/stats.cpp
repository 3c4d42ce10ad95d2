#include <fulmen/backend/device/gpu.h>
#include <fulmen/backend/device/stats.h>

#include <array>
#include <fstream>
#include <limits>
#include <numeric>

namespace fulmen {
namespace {

double busy_percent() {
  struct Reading {
    double idle = 0;
    double total = 0;
    double percent = 0;
  };
  thread_local Reading last;
  // User, nice, system, idle, waiting for I/O, and three more kinds of work.
  std::array<double, 8> ticks{};
  std::ifstream file("/proc/stat");
  std::string label;
  file >> label;
  for (double& count : ticks) file >> count;
  const double idle = ticks[3] + ticks[4];
  const double total = std::reduce(ticks.begin(), ticks.end());
  // The counters may not have moved since the last call.
  if (total > last.total)
    last = {idle, total, 100 * (1 - (idle - last.idle) / (total - last.total))};
  return last.percent;
}

std::map<std::string, double> cpu_stats() {
  std::map<std::string, double> memory;
  std::ifstream file("/proc/meminfo");
  for (std::string name; file >> name >> memory[name];)
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  const auto used = [&](const char* free, const char* total) {
    return memory[total] > 0 ? 100 * (1 - memory[free] / memory[total]) : 0;
  };
  return {{"cpu_percent", busy_percent()},
          {"cpu_vm_percent", used("MemAvailable:", "MemTotal:")},
          {"cpu_swap_percent", used("SwapFree:", "SwapTotal:")}};
}

}  // namespace

std::map<std::string, double> device_stats(c10::Device device) {
  return device.is_cuda() ? detail::gpu_memory_stats(device) : cpu_stats();
}

}  // namespace fulmen
