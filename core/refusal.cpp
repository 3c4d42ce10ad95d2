#include <fulmen/core/config_facts.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/refusal.h>
#include <fulmen/core/text.h>

namespace fulmen::detail {

void refuse_unless_saved(const std::string& word, const std::string& problem) {
  const ConfigFacts* facts = config_facts();
  if (facts == nullptr || !facts->saved_config_has(word)) throw InputError(printable(problem));
  warn(printable("the run goes on as its checkpoint was trained, but " + problem));
}

}  // namespace fulmen::detail
