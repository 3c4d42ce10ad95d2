#pragma once

#include <fulmen/data/text/tokenizer_spec.h>

namespace fulmen::detail {

/// Reads a folder as transformers does, and a file as `tokenizers` does. Throws InputError, with
/// the name of any stage, class or setting that fulmen lacks.
TokenizerSpec read_tokenizer(const std::filesystem::path& path);

}  // namespace fulmen::detail
