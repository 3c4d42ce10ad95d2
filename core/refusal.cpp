#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/refusal.h>
#include <fulmen/core/text.h>

namespace fulmen::detail {

void refuse_unless_saved(const std::string& word, const std::string& problem) {
  if (!saved_config_has() || !saved_config_has()(word)) throw InputError(printable(problem));
  warn(printable("the run goes on as its checkpoint was trained, but " + problem));
}

std::function<bool(const std::string&)>& saved_config_has() {
  static std::function<bool(const std::string&)> has;
  return has;
}

}  // namespace fulmen::detail
