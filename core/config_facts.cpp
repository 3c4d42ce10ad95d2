#include <fulmen/core/config_facts.h>

namespace fulmen::detail {

const ConfigFacts*& config_facts() {
  thread_local const ConfigFacts* facts = nullptr;
  return facts;
}

}  // namespace fulmen::detail
