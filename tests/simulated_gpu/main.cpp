// The fulmen program on simulated GPUs. It ends with a report of its waits and its memory.
#include <fulmen/cli/app.h>
#include <fulmen/core/console.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/runtime.h"
#include "simulated_gpu/timeline.h"

int main(int argc, char** argv) {
  using namespace fulmen::simulated;
  const int status = fulmen::App().run(argc, argv);
  const int64_t bytes = memory_use(current_gpu()).highest;
  if (bytes == 0) return status;

  const Timeline::Waits waits = Timeline::instance().waits();
  std::string report = c10::str("Simulated GPU: at most ", bytes, " bytes in use.");
  for (const auto& [count, times] : waits.steps_by_count)
    report += c10::str("\n  ", count, " waits between two backward passes: ", times, " times");
  for (const auto& [place, count] : waits.by_place)
    report += c10::str("\n  In all, ", count, " waits for ", place);
  fulmen::note(report);
  return status;
}
