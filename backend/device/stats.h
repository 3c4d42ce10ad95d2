#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>

namespace fulmen {

/// For the CPU, Lightning's three percentages of the whole machine: "cpu_percent", since this
/// thread's last call, "cpu_vm_percent" and "cpu_swap_percent". For a GPU, the allocator's totals
/// under the names of `torch.cuda.memory_stats`.
std::map<std::string, double> device_stats(c10::Device device);

}  // namespace fulmen
