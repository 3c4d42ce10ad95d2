#include <fulmen/cli/app.h>
#include <fulmen/core/text.h>

#include "target.h"

// The input is a config, and then command-line words, each after a byte of 1.
void fulmen::fuzz::try_input(const std::string& bytes) {
  // A path may be opened, and a device can be endless.
  if (bytes.find("dev") != bytes.find("devices") || bytes.find("proc") != std::string::npos) return;
  static const App kApp;
  std::vector<std::string> words = detail::split(bytes, '\x01');
  words.front() = as_file(words.front());
  words.insert(words.begin(), {"fit", "--print_config", "--config"});
  const int status = kApp.run(words);
  require(status == 0 || status == 2);
}
