#include <fulmen/callbacks/checkpoint_name.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>

#include <algorithm>

#include "target.h"

// The small parsers of text: encodings, and the pattern of a checkpoint's name.
void fulmen::fuzz::try_input(const std::string& bytes) {
  using namespace detail;
  require(restore_stray_bytes(escape_stray_bytes(bytes)) == bytes);
  require(printable(printable(bytes)) == printable(bytes));
  const std::string text = decoded_text(bytes, "input");
  require(text.find('\r') == std::string::npos && (!is_plain_text(bytes) || text == bytes));
  const std::string name = checkpoint_name(bytes, {{"step", 3}, {"val/loss", 1e300}}, true);
  require(std::ranges::count(name, '/') <= std::ranges::count(bytes, '/'));
}
