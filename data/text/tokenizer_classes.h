#pragma once

#include <fulmen/core/formats/json_file.h>

namespace fulmen::detail {

/// Most tokenizer classes of transformers 5 take only the vocabulary from the files, and build the
/// stages themselves. Returns those under the keys of `tokenizer.json`, or null for a class that
/// follows that file. "template" has the parts around a pair, if the class sets them.
///
/// Adds the class's defaults to `settings`. Throws InputError for a class that fulmen lacks.
Json stages_of_class(Json& settings, const Json& normalizer_of_file,
                     const std::filesystem::path& folder);

}  // namespace fulmen::detail
