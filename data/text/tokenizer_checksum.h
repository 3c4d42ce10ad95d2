#pragma once

#include <fulmen/data/text/tokenizer_spec.h>

namespace fulmen::detail {

/// A hash of all that decides the ids. Checkpoints hold it, so it must never change.
uint64_t checksum_of_tokenizer(const TokenizerSpec& spec);

}  // namespace fulmen::detail
