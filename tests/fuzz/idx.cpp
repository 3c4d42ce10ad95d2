#include <fulmen/data/idx.h>

#include "target.h"

void fulmen::fuzz::try_input(const std::string& bytes) {
  require(detail::read_idx(as_file(bytes)).clone().numel() > 0);
}
